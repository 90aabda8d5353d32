"""VeriSilicon's NPU, in the i.MX 8M Plus, the Amlogic A311D and the STM32MP2."""
