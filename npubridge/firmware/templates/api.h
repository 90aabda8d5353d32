/* Written by `npubridge firmware`. The model's inputs and outputs, and the calls that run it. */

#ifndef ${NAME}_H_
#define ${NAME}_H_

#include <stddef.h>
#include <stdint.h>

/* TFLite Micro's working memory, in bytes.
   ${arena_origin}
   Optimized kernels, such as CMSIS-NN's, can need more: define a larger size when you compile. */
#ifndef ${NAME}_ARENA_SIZE
#define ${NAME}_ARENA_SIZE ${arena_size}
#endif

/* The fast memory, in bytes, that you must pass to ethosu_init besides the arena. Vela plans it for
   an Ethos-U65 or U85 whose arena is in DRAM. 0 means that the model needs none. */
#define ${NAME}_FAST_MEMORY_SIZE ${fast_memory_size}

/* Define these to place the arena or the model in a linker section that the NPU can reach. */
#ifndef ${NAME}_ARENA_ATTRIBUTE
#define ${NAME}_ARENA_ATTRIBUTE
#endif
#ifndef ${NAME}_DATA_ATTRIBUTE
#define ${NAME}_DATA_ATTRIBUTE
#endif

#define ${NAME}_DATA_SIZE ${data_size}
#define ${NAME}_INPUT_COUNT ${input_count}
#define ${NAME}_OUTPUT_COUNT ${output_count}
#define ${NAME}_STATE_COUNT ${state_count}

/* A real value is (stored value - ZERO_POINT) * SCALE. SCALE is 0 where nothing is quantized. */

${ports}

#ifdef __cplusplus
extern "C" {
#endif

/* The .tflite file. */
extern const uint8_t ${name}_data[${NAME}_DATA_SIZE];

/* Loads the model, once. Returns 0 on success. */
int ${name}_init(void);

/* Where to write an input and read an output, after ${name}_init. The two can share memory, so
   write every input before each run, and read the outputs before you write the next inputs. */
void *${name}_input(size_t index);
const void *${name}_output(size_t index);

/* Runs the model. Returns 0 on success. It fills the state inputs of a streaming model itself,
   with what the run before gave. */
int ${name}_run(void);

/* Starts a new sequence. Returns 0 on success. */
int ${name}_reset(void);

/* Runs the stored samples and logs the verdict. Returns 0 if the test passes, 2 if the model does
   not run, and 3 on a mismatch. */
int ${name}_self_test(void);

/* The calls into TFLite Micro that the functions above build on. */
int ${name}_invoke(void);
int ${name}_reset_variables(void);
size_t ${name}_arena_used(void);
void ${name}_log(const char *format, ...);

#ifdef __cplusplus
}
#endif

#endif /* ${NAME}_H_ */
