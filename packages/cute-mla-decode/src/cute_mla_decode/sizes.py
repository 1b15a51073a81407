"""The shape of latent attention."""

LATENT = 512  # channels of a key that are also its value
ROTARY = 64
KEY = LATENT + ROTARY

#: The one invalid index that is not skipped: top-k gives it for a key that is missing.
MISSING_INDEX = -0x4E614E

FP8 = "float8_e4m3fn"
DTYPES = ("bfloat16", "float16", FP8)
