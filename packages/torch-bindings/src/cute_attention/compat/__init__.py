"""Other libraries' signatures over our kernels: a module for each, as their names collide."""
