"""What the simulator reports."""


class SimulationError(Exception):
    """The kernel did something that is wrong, or that the simulator cannot vouch for."""

    located = False

    def locate(self, where: object) -> None:
        """Prefix the message with the PTX line and warp, unless it has them already."""
        if not self.located:
            self.located = True
            self.args = (f"{where}: {self.args[0]}",)


class Unsupported(SimulationError):
    """An instruction, modifier or descriptor mode that is not modelled."""


class UncheckedForm(SimulationError):
    """A kernel relies on a part of the simulator that nothing independent has confirmed."""


class BadLaunch(SimulationError):
    """The launch does not fit the kernel, or the driver would refuse it."""


class Deadlock(SimulationError):
    """No warp can go on."""


class OutOfBounds(SimulationError):
    """An access outside the launch's tensors, the CTA's shared memory or its tensor memory."""


class Race(SimulationError):
    """Two conflicting accesses, neither of which happens before the other."""


class MissingFence(SimulationError):
    """Two accesses are ordered, but not by the fence or wait that the PTX manual asks for."""


class TensorMemoryLeak(SimulationError):
    """A CTA exited with tensor memory allocated."""


class UndefinedBehaviour(SimulationError):
    """Any other broken rule of the PTX manual, or a `trap`."""
