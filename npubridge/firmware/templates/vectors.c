/* Written by `npubridge firmware`. The samples, expected outputs and tolerances of the self-test. */

#include "${name}_vectors.h"

${vector_arrays}

const ${name}_test_input ${name}_test_inputs[${NAME}_INPUT_COUNT] = {
${test_inputs}
};

const ${name}_test_output ${name}_test_outputs[${NAME}_OUTPUT_COUNT] = {
${test_outputs}
};
