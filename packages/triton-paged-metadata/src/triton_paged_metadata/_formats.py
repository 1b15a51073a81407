"""The numbers that define the schedule and the caches."""

SEGMENT = 256  # keys; the schedule's unit of work
SCALE_BYTES = 4
#: Four equal bytes in this range are a UE8M0 of 2^-31 to 2^32, and no key's float32 scale: that
#: would be above 3e19, or negative and within 7e-20 of zero.
UE8M0_BYTES = range(0x60, 0xA0)
E4M3_LEAST, E4M3_MAX = 2.0**-9, 448.0
#: e2m1's largest value, and where each code gives way to the next. A tie goes to the even code.
E2M1_MAX, E2M1_STEPS = 6.0, (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
LEAST_PEAK = 1e-4  # keeps the scale of an all-zero key positive
MOST = 1 << 30  # of any count, so that 32-bit positions can step past the end
#: What top-k gives for a key that it should have had: the NaN of indices, and "NaN" in ASCII.
MISSING_INDEX = -0x4E614E
