/* Makes each call that is on stdin, and writes its status and outputs. Compile it with -DAPI(part)=NAME_##part. */
#include <stdio.h>
#include <stdlib.h>

enum { INPUTS = API(input_count), OUTPUTS = API(output_count) };

int main(int argc, char **argv) {
    API(model) *model;
    hotlap_input inputs[INPUTS];
    hotlap_output outputs[OUTPUTS];
    hotlap_status status = argc == 2 ? API(open)(argv[1], 0, &model) : HOTLAP_BAD_ARGUMENT;
    if (status) return status;
    while (fread(inputs, sizeof inputs, 1, stdin)) {
        for (int at = 0; at < INPUTS; at++)
            if (!fread((void *)(inputs[at].data = malloc(inputs[at].bytes)), inputs[at].bytes, 1, stdin)) return 99;
        status = API(output_shapes)(model, inputs, INPUTS, outputs, OUTPUTS);
        for (int at = 0; !status && at < OUTPUTS; at++) outputs[at].data = malloc(outputs[at].bytes);
        putchar(status = status ? status : API(run)(model, inputs, INPUTS, outputs, OUTPUTS));
        for (int at = 0; !status && at < OUTPUTS; at++) {
            fwrite(&outputs[at], sizeof *outputs, 1, stdout);
            fwrite(outputs[at].data, outputs[at].bytes, 1, stdout);
        }
    }
    API(close)(model);
    return 0;
}
