"""The shape of latent attention."""

LATENT = 512  # channels of a key that are also its value
ROTARY = 64
KEY = LATENT + ROTARY

FP8 = "float8_e4m3fn"
DTYPES = ("bfloat16", "float16", FP8)


def out_dtype(dtype: str) -> str:
    return "bfloat16" if dtype == FP8 else dtype
