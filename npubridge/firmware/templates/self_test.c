/* Written by `npubridge firmware`. Compares this device's outputs with the desktop's. */

#include "${name}_vectors.h"

enum { PASSED = 0, CANNOT_RUN = 2, MISMATCH = 3 };

/* The error of a NaN or an infinity where a number belongs. It is beyond every tolerance. */
#define UNBOUNDED 1e30

typedef union {
  uint8_t bytes[8];
  int8_t int8;
  int16_t int16;
  int32_t int32;
  uint32_t bits;
  float real;
} element;

typedef struct {
  double largest, squares;
} errors;

static uint32_t crc32(const uint8_t *bytes, size_t count) {
  uint32_t crc = 0xffffffffu;
  int bit;
  while (count--) {
    crc ^= *bytes++;
    for (bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320u : 0);
  }
  return ~crc;
}

/* 0 for an ordinary float, 1 or 2 for an infinity, and 3 for NaN. This reads the bits, so that it
   also holds under -ffast-math. */
static int special(element value) {
  const uint32_t magnitude = value.bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return 3;
  return magnitude < ${infinite_bits}u ? 0 : 1 + (int)(value.bits >> 31);
}

static double number(const ${name}_test_output *output, element value) {
  if (output->comparison == ${NAME}_FLOAT) return (double)value.real;
  if (output->comparison == ${NAME}_UNSIGNED) return value.bytes[0];
  if (output->element_bytes == 1) return value.int8;
  return output->element_bytes == 2 ? value.int16 : value.int32;
}

static double error_in_steps(const ${name}_test_output *output, const uint8_t *actual_bytes,
                             const uint8_t *expected_bytes) {
  element actual = {{0}}, expected = {{0}};
  double steps;
  int differs = 0;
  size_t i;
  for (i = 0; i < output->element_bytes; ++i) {
    actual.bytes[i] = actual_bytes[i];
    expected.bytes[i] = expected_bytes[i];
    differs |= actual_bytes[i] != expected_bytes[i];
  }
  if (!differs || output->comparison == ${NAME}_EXACT) return differs;
  if (output->comparison == ${NAME}_FLOAT && (special(actual) || special(expected))) {
    return special(actual) == special(expected) ? 0 : UNBOUNDED;
  }
  steps = (number(output, actual) - number(output, expected)) / output->step;
  steps = steps < 0 ? -steps : steps;
  /* Rounded, or a dequantized error of one step would read 1.0000001. */
  return steps < 1e6 ? (double)(uint32_t)(steps * 1000 + 0.5) / 1000 : steps;
}

static void write_inputs(size_t sample) {
  size_t index, i;
  for (index = 0; index < ${NAME}_INPUT_COUNT; ++index) {
    const ${name}_test_input *input = &${name}_test_inputs[index];
    uint8_t *tensor = (uint8_t *)${name}_input(index);
    if (!input->samples) continue;
    for (i = 0; i < input->bytes; ++i) tensor[i] = input->samples[sample * input->bytes + i];
  }
}

static void add_errors(size_t index, size_t sample, errors *found) {
  const ${name}_test_output *output = &${name}_test_outputs[index];
  const size_t width = output->element_bytes;
  const uint8_t *actual = (const uint8_t *)${name}_output(index);
  const uint8_t *expected = output->expected + sample * output->elements * width;
  size_t i;
  for (i = 0; i < output->elements; ++i) {
    const double steps = error_in_steps(output, actual + i * width, expected + i * width);
    if (steps > found->largest) found->largest = steps;
    found->squares += steps * steps;
  }
}

/* Small printf libraries have no floats. */
static int rounded(double steps) { return steps < 1e9 ? (int)(steps + 0.5) : 1000000000; }

static int judge(const ${name}_test_output *output, errors found) {
  const double count = (double)output->elements * ${NAME}_SAMPLE_COUNT;
  const int rms_is_within = found.squares <= output->rms_steps * output->rms_steps * count;
  const int passed = rms_is_within && found.largest <= output->max_steps;
  ${name}_log("%s: largest error %d steps, %d allowed; rms error %s: %s", output->name,
      rounded(found.largest), rounded(output->max_steps),
      rms_is_within ? "within tolerance" : "too large", passed ? "ok" : "MISMATCH");
  return passed;
}

static int cannot_run(const char *cause) {
  ${name}_log("self-test FAILED: %s", cause);
  return CANNOT_RUN;
}

int ${name}_self_test(void) {
  errors found[${NAME}_OUTPUT_COUNT] = {{0, 0}};
  size_t sample, index;
  int passed = 1;

  /* One wrong weight can move the outputs by less than rounding does. */
  if (crc32(${name}_data, ${NAME}_DATA_SIZE) != ${NAME}_DATA_CRC32) {
    ${name}_log("self-test FAILED: the model's bytes are not those that gave the expected outputs");
    return MISMATCH;
  }
  if (${name}_init() != 0) return cannot_run("the model does not load");
  ${name}_log("arena: %u of %u bytes used", (unsigned)${name}_arena_used(),
      (unsigned)${NAME}_ARENA_SIZE);
  for (sample = 0; sample < ${NAME}_SAMPLE_COUNT; ++sample) {
    /* A streaming model runs its samples as one sequence. */
    const int starts_anew = sample == 0 || ${NAME}_STATE_COUNT == 0;
    if (starts_anew && ${name}_reset() != 0) return cannot_run("the model does not reset");
    write_inputs(sample);
    if (${name}_run() != 0) return cannot_run("the model does not run");
    for (index = 0; index < ${NAME}_OUTPUT_COUNT; ++index) add_errors(index, sample, &found[index]);
  }
  if (${name}_reset() != 0) return cannot_run("the model does not reset");
  for (index = 0; index < ${NAME}_OUTPUT_COUNT; ++index) {
    passed &= judge(&${name}_test_outputs[index], found[index]);
  }
  ${name}_log("self-test %s: %d sample(s)", passed ? "PASSED" : "FAILED", ${NAME}_SAMPLE_COUNT);
  return passed ? PASSED : MISMATCH;
}
