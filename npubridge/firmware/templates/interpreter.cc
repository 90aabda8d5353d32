// Written by `npubridge firmware`. The calls into TFLite Micro.

#include <cstdarg>

#include "${name}.h"
#include "${name}_resolver.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_log.h"
#include "tensorflow/lite/micro/system_setup.h"
#include "tensorflow/lite/schema/schema_generated.h"

namespace {

alignas(16) ${NAME}_ARENA_ATTRIBUTE uint8_t arena[${NAME}_ARENA_SIZE];
tflite::MicroInterpreter* interpreter = nullptr;

}  // namespace

int ${name}_init(void) {
  const tflite::MicroOpResolver* resolver = ${name}_resolver();
  if (resolver == nullptr) return 1;
  static tflite::MicroInterpreter instance(tflite::GetModel(${name}_data), *resolver, arena,
                                           sizeof(arena));
  static const bool allocated = instance.AllocateTensors() == kTfLiteOk;
  interpreter = allocated ? &instance : nullptr;
  return !allocated;
}

void* ${name}_input(size_t index) { return interpreter->input(index)->data.raw; }

const void* ${name}_output(size_t index) { return interpreter->output(index)->data.raw; }

int ${name}_invoke(void) { return interpreter->Invoke() != kTfLiteOk; }

int ${name}_reset_variables(void) { return interpreter->Reset() != kTfLiteOk; }

size_t ${name}_arena_used(void) { return interpreter->arena_used_bytes(); }

void ${name}_log(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  VMicroPrintf(format, arguments);
  va_end(arguments);
}

#ifdef SELF_TEST_MAIN
int main() {
  tflite::InitializeTarget();
  return ${name}_self_test();
}
#endif
