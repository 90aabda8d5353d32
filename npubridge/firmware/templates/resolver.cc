// Written by `npubridge firmware`. The ops that the model needs.

#include "${name}_resolver.h"

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

const tflite::MicroOpResolver* ${name}_resolver() {
  static tflite::MicroMutableOpResolver<${op_count}> resolver;
  static const bool registered =
${registrations};
  return registered ? &resolver : nullptr;
}
