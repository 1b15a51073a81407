"""The types of latent attention, and its special index."""

#: The one invalid index that is not skipped: top-k gives it for a key that is missing.
MISSING_INDEX = -0x4E614E

FP8 = "float8_e4m3fn"
DTYPES = ("bfloat16", "float16", FP8)
FP8_CACHES = (FP8, "uint8")
