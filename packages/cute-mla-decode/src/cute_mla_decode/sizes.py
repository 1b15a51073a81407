"""The shape of latent attention."""

LATENT = 512  # channels of a key that are also its value
ROTARY = 64
KEY = LATENT + ROTARY

#: A packed key: e4m3 latent channels, a float32 scale for each group of them, bf16 rotary ones.
GROUP = 128
SCALES_AT, ROTARY_AT = LATENT, LATENT + 4 * LATENT // GROUP
RECORD = ROTARY_AT + 2 * ROTARY

#: The one invalid index that is not skipped: top-k gives it for a key that is missing.
MISSING_INDEX = -0x4E614E

FP8 = "float8_e4m3fn"
DTYPES = ("bfloat16", "float16", FP8)


def out_dtype(dtype: str) -> str:
    return "bfloat16" if dtype == FP8 else dtype
