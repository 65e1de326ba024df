/* The other half of c_library.py. Each line on stdin asks for so many calls, and gets the seconds that each took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { INPUTS = API(input_count), MOST_FEEDS = 64 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Its arguments are the weights, the file of calls to read, and the file of their answers to write. */
int main(int argc, char **argv) {
    static hotlap_input feeds[MOST_FEEDS][INPUTS];
    static hotlap_output outputs[MOST_FEEDS];
    API(model) *model;
    int count = 0, calls;
    if (argc != 4 || API(open)(argv[1], 0, &model)) return 1;
    FILE *given = fopen(argv[2], "rb"), *answers = fopen(argv[3], "wb");
    for (; count < MOST_FEEDS && fread(feeds[count], sizeof *feeds, 1, given); count++) {
        for (hotlap_input *input = feeds[count]; input < feeds[count] + INPUTS; input++)
            if (!fread((void *)(input->data = malloc(input->bytes)), input->bytes, 1, given)) return 2;
        if (API(output_shapes)(model, feeds[count], INPUTS, &outputs[count], 1)) return 3;
        outputs[count].data = malloc(outputs[count].bytes);
        if (API(run)(model, feeds[count], INPUTS, &outputs[count], 1)) return 4;
        fwrite(outputs[count].data, outputs[count].bytes, 1, answers);
    }
    fclose(answers);
    while (scanf("%d", &calls) == 1) {
        double start = now();
        for (int at = 0; at < calls; at++)
            if (API(run)(model, feeds[at % count], INPUTS, &outputs[at % count], 1)) return 4;
        printf("%g\n", (now() - start) / calls);
        fflush(stdout);
    }
    API(close)(model);
    return 0;
}
