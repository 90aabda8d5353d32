"""MediaTek's APU."""
