/* Stands in for MediaTek's closed libneuron_adapter.so, so that LiteRT's real plugin can run.
   It supports every operation that the plugin can translate, and appends each one's code to the
   file that NEURON_OPS names. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { UNTRANSLATED = 10001, MOST_OPERATIONS = 4096 };

static char handle, is_supported[MOST_OPERATIONS];
static int added;

#define SUCCEEDS(name) int name(void) { return 0; }

int Neuron_getVersion(uint8_t version[3]) { return !memcpy(version, "\10\2\36", 3); }
int NeuronModel_create(void **model) { return *model = &handle, added = 0; }
int NeuronCompilation_create(void *model, void **made) { return !(*made = model); }
int NeuronCompilation_createWithOptions(void *model, void **made) { return !(*made = model); }
int NeuronCompilation_getCompiledNetworkSize(void *made, size_t *size) { return !(*size = 16); }

int NeuronCompilation_getSupportedOperations(void *made, uint32_t count, char *supported) {
  return !memcpy(supported, is_supported, count);
}

int NeuronModel_getExtensionOperandType(void *model, char *name, int code, int32_t *type) {
  return !(*type = 9000);
}

int NeuronModel_getExtensionOperationType(void *model, char *name, int code, int32_t *type) {
  return !(*type = 9001);
}

int NeuronModel_addOperation(void *model, int code) {
  FILE *log = fopen(getenv("NEURON_OPS"), "a");
  is_supported[added++ % MOST_OPERATIONS] = code != UNTRANSLATED;
  fprintf(log, "%d\n", code);
  return fclose(log);
}

SUCCEEDS(Neuron_getL1MemorySizeKb)
SUCCEEDS(NeuronCompilation_finish)
SUCCEEDS(NeuronCompilation_free)
SUCCEEDS(NeuronCompilation_setL1MemorySizeKb)
SUCCEEDS(NeuronCompilation_setOptimizationHint)
SUCCEEDS(NeuronCompilation_setOptimizationString)
SUCCEEDS(NeuronCompilation_setPreference)
SUCCEEDS(NeuronCompilation_setPriority)
SUCCEEDS(NeuronCompilation_storeCompiledNetwork)
SUCCEEDS(NeuronModel_addOperand)
SUCCEEDS(NeuronModel_finish)
SUCCEEDS(NeuronModel_free)
SUCCEEDS(NeuronModel_identifyInputsAndOutputs)
SUCCEEDS(NeuronModel_relaxComputationFloat32toFloat16)
SUCCEEDS(NeuronModel_setName)
SUCCEEDS(NeuronModel_setOperandPerChannelQuantParams)
SUCCEEDS(NeuronModel_setOperandSymmPerChannelQuantParams)
SUCCEEDS(NeuronModel_setOperandValue)
