// Written by `npubridge firmware`. For C++ only.

#ifndef ${NAME}_RESOLVER_H_
#define ${NAME}_RESOLVER_H_

#include "tensorflow/lite/micro/micro_op_resolver.h"

// Exactly the ops that the model needs, or null if one cannot be registered.
const tflite::MicroOpResolver* ${name}_resolver();

#endif  // ${NAME}_RESOLVER_H_
