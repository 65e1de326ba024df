// A program with two exported models: "text", which is toy.first_token, and "model", which is toy.mlp.
#include "model.h"
#include "text.h"

#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

static std::vector<float> classify(text_model *model, int64_t rows, int64_t tokens) {
    std::vector<int64_t> ids(rows * tokens), mask(rows * tokens, 1);
    for (size_t at = 0; at < ids.size(); at++) ids[at] = at * 7 % 50;
    std::vector<float> logits(rows * 8);
    hotlap_input inputs[] = {{ids.data(), ids.size() * 8, HOTLAP_INT64, 2, {rows, tokens}},
                             {mask.data(), mask.size() * 8, HOTLAP_INT64, 2, {rows, tokens}}};
    hotlap_output output = {};
    output.data = logits.data(), output.bytes = logits.size() * 4;
    assert(text_run(model, inputs, 2, &output, 1) == HOTLAP_OK && output.shape[0] == rows);
    return logits;
}

// The last bits depend on how many threads a call gets.
static bool are_close(const std::vector<float> &one, const std::vector<float> &other) {
    return std::equal(one.begin(), one.end(), other.begin(), [](float a, float b) { return std::fabs(a - b) < 1e-3; });
}

static void refuses_bad_arguments(model_model *model) {
    static float x[64], y[20];
    const hotlap_input good = {x, sizeof x, HOTLAP_FLOAT32, 2, {2, 32}};
    const hotlap_output room = {y, sizeof y, HOTLAP_BOOL, 0, {}};
#define GIVES(status, change)                                                                                          \
    {                                                                                                                  \
        hotlap_input in = good, *inputs = &in;                                                                         \
        hotlap_output out = room;                                                                                      \
        size_t count = 1;                                                                                              \
        change;                                                                                                        \
        assert(model_run(model, inputs, count, &out, 1) == status);                                                    \
    }
    GIVES(HOTLAP_OK, )
    GIVES(HOTLAP_BAD_ARGUMENT, inputs = nullptr)
    GIVES(HOTLAP_BAD_ARGUMENT, count = 2)
    GIVES(HOTLAP_BAD_ARGUMENT, in.data = nullptr)
    GIVES(HOTLAP_BAD_ARGUMENT, out.data = nullptr)
    GIVES(HOTLAP_BAD_ARGUMENT, in.bytes--)
    GIVES(HOTLAP_BAD_ARGUMENT, out.bytes--)
    GIVES(HOTLAP_BAD_ARGUMENT, in.type = HOTLAP_INT32)
    GIVES(HOTLAP_BAD_ARGUMENT, out.data = x + 44)
    GIVES(HOTLAP_BAD_SHAPE, in.rank = 99)
    GIVES(HOTLAP_BAD_SHAPE, in.shape[0] = 0)
    GIVES(HOTLAP_BAD_SHAPE, in.shape[0] = -2)
    GIVES(HOTLAP_BAD_SHAPE, in.shape[0] = INT64_C(1) << 62)
    GIVES(HOTLAP_BAD_SHAPE, in.shape[1] = 16)
    assert(model_run(nullptr, &good, 1, nullptr, 1) == HOTLAP_BAD_ARGUMENT);
    assert(model_open(nullptr, 0, &model) == HOTLAP_BAD_ARGUMENT && !model);
    assert(model_open("model.weights", -1, &model) == HOTLAP_BAD_ARGUMENT);
    model_close(nullptr);
}

static int threads() {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static void await_one_thread() {  // a thread stays listed for a moment after it is joined
    for (int tries = 0; threads() > 1; tries++) assert(tries < 3000 && !usleep(10000));
}

static size_t memory() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

int main(int, char **argv) {
    const char *text_weights = argv[1], *model_weights = argv[2], *copy_of_text_library = argv[3];
    text_model *text;
    model_model *other;
    assert(text_open(model_weights, 0, &text) == HOTLAP_BAD_WEIGHTS && !text);
    assert(!text_open(text_weights, 4, &text) && threads() == 4 && !model_open(model_weights, 0, &other));
    assert(!strcmp(text_input_names[1], "mask") && !text_input_names[2] && !strcmp(model_output_names[0], "y"));
    refuses_bad_arguments(other);

    std::vector<std::vector<float>> expected;
    for (int at = 0; at < 12; at++) expected.push_back(classify(text, 1 + at * 6, 12 - at));
    std::vector<std::thread> callers;
    for (int first = 0; first < 8; first++)
        callers.emplace_back([&, first] {
            for (int turn = first; turn < first + 36; turn++)
                assert(are_close(classify(text, 1 + turn % 12 * 6, 12 - turn % 12), expected[turn % 12]));
        });
    for (auto &caller : callers) caller.join();

    usleep(100000);
    if (!fork()) {
        bool is_same = are_close(classify(text, 67, 1), expected[11]);
        text_close(text);
        _exit(!is_same);
    }
    int child;
    assert(wait(&child) > 0 && !child);
    text_close(text), model_close(other);
    await_one_thread();

    size_t before = 0;
    for (int turn = 0; turn < 40; turn++) {
        if (turn == 10) before = memory();  // the C library has filled its own caches by then
        assert(!text_open(text_weights, 3, &text));
        if (turn % 2) classify(text, 9, 12);  // so that it closes with helpers both asleep and awake
        text_close(text);
    }
    assert(memory() < before + 1000);

    void *library = dlopen(copy_of_text_library, RTLD_NOW | RTLD_DEEPBIND);
    assert(!((decltype(&text_open))dlsym(library, "text_open"))(text_weights, 4, &text));
    ((decltype(&text_close))dlsym(library, "text_close"))(text);
    assert(!dlclose(library) && !dlopen(copy_of_text_library, RTLD_NOW | RTLD_NOLOAD));
    await_one_thread();
}
