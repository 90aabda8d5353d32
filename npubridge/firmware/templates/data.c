/* Written by `npubridge firmware`. The .tflite file. */

#include "${name}.h"

/* TFLite Micro and the Ethos-U driver read the weights in place, and need them aligned. */
${NAME}_DATA_ATTRIBUTE
#ifdef __cplusplus
alignas(16)
#elif defined(__GNUC__)
__attribute__((aligned(16)))
#else
_Alignas(16)
#endif
const uint8_t ${name}_data[${NAME}_DATA_SIZE] = {
${data}
};
