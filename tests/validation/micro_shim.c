/* Stands in for the firmware's C++ half. The test's callback runs the model in TFLite Micro's
   Python package. Inputs and outputs share one buffer, as they may in a real arena. */

#include <stdarg.h>
#include <stdio.h>

#include "model.h"

#define SLOT 65536

uint8_t shim_memory[4 * SLOT];
int (*shim_invoke)(void);

int model_init(void) { return 0; }
void *model_input(size_t index) { return shim_memory + index * SLOT; }
const void *model_output(size_t index) { return shim_memory + index * SLOT; }
int model_invoke(void) { return shim_invoke(); }
int model_reset_variables(void) { return 0; }
size_t model_arena_used(void) { return 0; }

void model_log(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vprintf(format, arguments);
  va_end(arguments);
  puts("");
  fflush(stdout);
}
