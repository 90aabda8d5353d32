/* Written by `npubridge firmware`. The samples, expected outputs and tolerances of the self-test. */

#ifndef ${NAME}_VECTORS_H_
#define ${NAME}_VECTORS_H_

#include "${name}.h"

#define ${NAME}_SAMPLE_COUNT ${sample_count}
#define ${NAME}_DATA_CRC32 ${crc32}u

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  const uint8_t *samples; /* One after another. Null for a state input. */
  size_t bytes;           /* Of one sample. */
} ${name}_test_input;

typedef enum {
  ${NAME}_EXACT, /* Indices and masks: each wrong element counts as one step. */
  ${NAME}_UNSIGNED,
  ${NAME}_SIGNED,
  ${NAME}_FLOAT
} ${name}_comparison;

typedef struct {
  const char *name;
  const uint8_t *expected; /* One sample after another. */
  size_t elements, element_bytes;
  ${name}_comparison comparison;
  double step;                 /* The size of one step, in stored values. */
  double max_steps, rms_steps; /* The tolerances, over all samples. */
} ${name}_test_output;

extern const ${name}_test_input ${name}_test_inputs[${NAME}_INPUT_COUNT];
extern const ${name}_test_output ${name}_test_outputs[${NAME}_OUTPUT_COUNT];

#ifdef __cplusplus
}
#endif

#endif /* ${NAME}_VECTORS_H_ */
