/* $name: a model exported by hotlap, with the recipe $recipe.
 *
 * It runs on $triple, on a CPU with the instruction set $cpu.
 *
$description
 */
#ifndef ${name}_INCLUDED
#define ${name}_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifndef HOTLAP_TYPES_1 /* the same for every exported model */
#define HOTLAP_TYPES_1

typedef enum {
    HOTLAP_OK = 0,
    HOTLAP_BAD_ARGUMENT = 1, /* a null pointer, a wrong count or type, a short buffer, or buffers that overlap */
    HOTLAP_BAD_SHAPE = 2,    /* not one of the shapes above */
    HOTLAP_BAD_VALUES = 3,   /* outside the limits above, or values for which it might differ from the source model */
    HOTLAP_WRONG_CPU = 4,
    HOTLAP_CANNOT_READ = 5,  /* the weights file; errno says why */
    HOTLAP_BAD_WEIGHTS = 6,  /* the file is cut short, damaged or another export's */
    HOTLAP_NO_MEMORY = 7
} hotlap_status;

typedef enum { /* numbered as in ONNX */
    HOTLAP_FLOAT32 = 1, HOTLAP_UINT8 = 2, HOTLAP_INT8 = 3, HOTLAP_INT16 = 5, HOTLAP_INT32 = 6, HOTLAP_INT64 = 7,
    HOTLAP_BOOL = 9, /* a byte that is 0 or 1 */
    HOTLAP_FLOAT64 = 11
} hotlap_type;

/* Values lie in row-major order with no gaps. `bytes` is the size of the buffer, which may be larger than they need. */
typedef struct { const void *data; size_t bytes; hotlap_type type; int rank; int64_t shape[8]; } hotlap_input;
/* You give `data` and `bytes`, and a call fills in the rest. */
typedef struct { void *data; size_t bytes; hotlap_type type; int rank; int64_t shape[8]; } hotlap_output;

#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { ${name}_input_count = $input_count, ${name}_output_count = $output_count };
/* In UTF-8, each followed by a null pointer. */
extern const char *const ${name}_input_names[], *const ${name}_output_names[];
/* For each output, such a list of the class labels that its numbers stand for, or else a null pointer. */
extern const char *const *const ${name}_output_labels[];

typedef struct ${name}_model ${name}_model;

/* Checks the CPU, reads the weights and starts the threads. 0 threads is as many as the plan would use in Python. */
hotlap_status ${name}_open(const char *weights_path, int threads, ${name}_model **model);

/* Sets each output's type, shape and `bytes` for inputs of these shapes. It reads no `data`. */
hotlap_status ${name}_output_shapes(const ${name}_model *model,
    const hotlap_input *inputs, size_t input_count, hotlap_output *outputs, size_t output_count);

/* Any number of threads may call it at once. After an error the outputs' values mean nothing. */
hotlap_status ${name}_run(${name}_model *model,
    const hotlap_input *inputs, size_t input_count, hotlap_output *outputs, size_t output_count);

/* Ends its threads and frees its memory, once no call is running. A null pointer is ignored. */
void ${name}_close(${name}_model *model);

const char *${name}_message(hotlap_status status);

#ifdef __cplusplus
}
#endif
#endif
