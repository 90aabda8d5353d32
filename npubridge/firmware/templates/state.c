/* Written by `npubridge firmware`. Running the model, and carrying its state from run to run. */

#include "${name}.h"

#if ${NAME}_STATE_COUNT

typedef struct {
  size_t input, output, bytes;
  const uint8_t *initial;
  uint8_t *saved; /* Outside the arena, where the next inputs could overwrite it. */
} state;

${state_arrays}

static const state states[${NAME}_STATE_COUNT] = {
${states}
};
static int has_run;

static void copy(void *to, const void *from, size_t bytes) {
  size_t i;
  for (i = 0; i < bytes; ++i) ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
}

int ${name}_run(void) {
  const state *s;
  for (s = states; s < states + ${NAME}_STATE_COUNT; ++s) {
    copy(${name}_input(s->input), has_run ? s->saved : s->initial, s->bytes);
  }
  if (${name}_invoke() != 0) return 1;
  for (s = states; s < states + ${NAME}_STATE_COUNT; ++s) {
    copy(s->saved, ${name}_output(s->output), s->bytes);
  }
  has_run = 1;
  return 0;
}

int ${name}_reset(void) {
  has_run = 0;
  return ${name}_reset_variables();
}

#else

int ${name}_run(void) { return ${name}_invoke(); }

int ${name}_reset(void) { return ${name}_reset_variables(); }

#endif
