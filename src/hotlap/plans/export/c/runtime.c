/* What an exported library does around its kernels: the work of runner.py, route.py and threads.py's `Pool`.
 *
 * It is compiled for the architecture's plainest CPU. sources.py writes the two files that it includes.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include "public.h"
#pragma GCC visibility pop

typedef struct {
    hotlap_type type;
    int rank, batch_axis; /* -1 unless the batch is split */
    int64_t shape[8];     /* a size, or -1 - n for the free axis n */
    int is_finite, is_bounded, with_nan, with_zeros, row_axis;
    double lowest, highest, least_peak;
    size_t columns, settings, setting_bytes;
    const float *column_lows, *column_highs;
    const unsigned char *seen;
} input_form;

typedef struct {
    hotlap_type type;
    int batch_axis;
} output_form;

#include "model.h"

typedef NAMED(model) model_t;
/* The code that takes a schedule through its launches, a helper's loop, and then the kernels. */
extern __attribute__((visibility("hidden"))) void (*const NAMED(code)[])(void);
enum { RUN_LAUNCHES, HELP_OUT };

/* A row of the index, as image.py writes it. The rows are sorted by their axes, of which a split batch is the last. */
enum { ROW_WORKSPACE = AXES, ROW_LENGTH, ROW_FORM, ROW_OWN, ROW_OUTPUTS, ROW = ROW_OUTPUTS + OUTPUTS * (1 + RANK) };
enum { HUGE_PAGE = 2 << 20, MOST_THREADS = 1024 };

#define WORD(start, offset) (*(int64_t *)((char *)(start) + (offset)))

typedef struct {
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    int is_free, is_closed;
    char *scratch;
} helper_t;

/* What one call needs for itself. It is kept for the next. */
typedef struct caller {
    struct caller *next;
    char *workspace;
    size_t bytes;
    const int64_t *row; /* that `schedule` was made from */
    int64_t schedule[LONGEST_SCHEDULE];
} caller_t;

struct NAMED(model) {
    char *weights, *pool;
    const int64_t *tables;
    pid_t process;
    pthread_mutex_t mutex;
    caller_t *spare;
    int helper_count;
    helper_t helpers[];
};

/* The CPU */

#if defined(__x86_64__)
#include <cpuid.h>
enum { EAX, EBX, ECX, EDX };

static inline int cpu_bit(unsigned leaf, unsigned subleaf, int word, int bit) {
    unsigned r[4];
    if (leaf == 7 && !(__get_cpuid_count(leaf, 0, r, r + 1, r + 2, r + 3) && r[EAX] >= subleaf)) return 0;
    return __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) && r[word] >> bit & 1;
}

/* The system must also save the wide registers when it switches threads. */
static inline int system_saves(unsigned states) {
    unsigned low, high;
    if (!cpu_bit(1, 0, ECX, 27)) return 0;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & states) == states;
}

#define HAS_avx2 (system_saves(6) && cpu_bit(1, 0, ECX, 23) && cpu_bit(1, 0, ECX, 28) && cpu_bit(7, 0, EBX, 5))
#define HAS_fma cpu_bit(1, 0, ECX, 12)
#define HAS_movbe cpu_bit(1, 0, ECX, 22)
#define HAS_f16c cpu_bit(1, 0, ECX, 29)
#define HAS_bmi cpu_bit(7, 0, EBX, 3)
#define HAS_bmi2 cpu_bit(7, 0, EBX, 8)
#define HAS_lzcnt cpu_bit(0x80000001, 0, ECX, 5)
#define HAS_avxvnni cpu_bit(7, 1, EAX, 4)
#define HAS_avx512f (system_saves(0xe6) && cpu_bit(7, 0, EBX, 16))
#define HAS_avx512dq cpu_bit(7, 0, EBX, 17)
#define HAS_avx512bw cpu_bit(7, 0, EBX, 30)
#define HAS_avx512vl cpu_bit(7, 0, EBX, 31)
#define HAS_avx512vnni cpu_bit(7, 0, ECX, 11)
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static inline int system_has(const char *name) {
    int answer = 0;
    size_t size = sizeof answer;
    return !sysctlbyname(name, &answer, &size, NULL, 0) && answer;
}

#define HAS_neon 1
#define HAS_dotprod system_has("hw.optional.arm.FEAT_DotProd")
#elif defined(__aarch64__)
#include <sys/auxv.h>
#define HAS_neon (getauxval(AT_HWCAP) >> 1 & 1)
#define HAS_dotprod (getauxval(AT_HWCAP) >> 20 & 1)
#endif

#ifdef __linux__
/* How many of the file's first two words are numbers. */
static int read_numbers(const char *path, long *first, long *second) {
    FILE *file = fopen(path, "re");
    int count = file ? fscanf(file, "%ld %ld", first, second) : 0;
    if (file) fclose(file);
    return count;
}
#endif

/* As in hardware/cpu.py, but for the quota of the outermost cgroup in sight, which is a container's. */
static long usual_threads(void) {
    long usable = sysconf(_SC_NPROCESSORS_ONLN), physical = usable;
#ifdef __linux__
    cpu_set_t allowed, cores;
    long quota = 0, period = 0, first, unused;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) {
        CPU_ZERO(&cores);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            char path[96];
            if (!CPU_ISSET(cpu, &allowed)) continue;
            snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
            if (read_numbers(path, &first, &unused) < 1) first = cpu;
            CPU_SET(first, &cores);
        }
        usable = CPU_COUNT(&allowed), physical = CPU_COUNT(&cores);
    }
    if (read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period) < 2) {
        read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &unused);
        read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &unused);
    }
    if (quota > 0 && period > 0 && quota / period < usable) usable = quota / period;
#endif
    long wanted = PLAN_THREADS ? PLAN_THREADS : physical;
    return usable < 1 ? 1 : wanted < usable ? wanted : usable;
}

/* Memory and weights */

static char *aligned(size_t bytes) {
    void *memory;
    int is_large = bytes >= HUGE_PAGE;
    if (is_large) bytes += -bytes % HUGE_PAGE;
    if (posix_memalign(&memory, is_large ? HUGE_PAGE : 256, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

static uint64_t checksum(const uint64_t *words, size_t count) {
    uint64_t sum = 0;
    for (size_t at = 0; at < count; at++) {
        uint64_t word = words[at] + at * MIXER;
        word = (word ^ word >> 32) * MIXER;
        sum += word ^ word >> 29;
    }
    return sum;
}

/* They are read and not mapped, so that a later change to the file cannot change an answer. */
static hotlap_status read_weights(const char *path, char *weights) {
    FILE *file = fopen(path, "rbe");
    if (!file) return HOTLAP_CANNOT_READ;
    int is_whole = fread(weights, 1, WEIGHTS_BYTES, file) == WEIGHTS_BYTES && getc(file) == EOF;
    int has_failed = ferror(file), cause = errno;
    fclose(file);
    errno = cause;
    if (has_failed) return HOTLAP_CANNOT_READ;
    return is_whole && checksum((uint64_t *)weights, WEIGHTS_BYTES / 8) == CHECKSUM ? HOTLAP_OK : HOTLAP_BAD_WEIGHTS;
}

/* Threads */

static int acquire(helper_t *helper, int waits) {
    (void)waits;
    pthread_mutex_lock(&helper->mutex);
    while (!helper->is_free && !helper->is_closed) pthread_cond_wait(&helper->changed, &helper->mutex);
    int is_open = !helper->is_closed;
    helper->is_free = 0;
    pthread_mutex_unlock(&helper->mutex);
    return is_open;
}

static void wake(helper_t *helper, int *reason) {
    pthread_mutex_lock(&helper->mutex);
    *reason = 1;
    pthread_mutex_unlock(&helper->mutex);
    pthread_cond_signal(&helper->changed);
}

static void release(helper_t *helper) { wake(helper, &helper->is_free); }

static void *help(void *seat) {
    ((int64_t (*)(void *))NAMED(code)[HELP_OUT])(seat);
    return NULL;
}

static void free_helper(helper_t *helper) {
    pthread_mutex_destroy(&helper->mutex);
    pthread_cond_destroy(&helper->changed);
    free(helper->scratch);
}

/* If one cannot be started, calls run on the threads that there are. */
static void start_pool(model_t *model, int threads) {
    char *pool = memset(model->pool, 0, 2 * (size_t)threads * SEAT);
    WORD(pool, POOL_CORES) = threads;
    WORD(pool, POOL_ACQUIRE) = (intptr_t)acquire;
    WORD(pool, POOL_RELEASE) = (intptr_t)release;
    WORD(pool, POOL_YIELD) = (intptr_t)sched_yield;
    for (char *seat = pool + SEAT; seat < pool + 2 * threads * SEAT; seat += SEAT) {
        WORD(seat, SEAT_NEXT) = (intptr_t)seat;
        WORD(seat, SEAT_POOL) = (intptr_t)pool;
    }
    sigset_t every, before; /* signals are for the program's own threads */
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before);
    for (int number = 1; number < threads && number < USEFUL_THREADS; number++) {
        helper_t *helper = &model->helpers[number - 1];
        char *seat = pool + (threads + number) * SEAT;
        pthread_mutex_init(&helper->mutex, NULL);
        pthread_cond_init(&helper->changed, NULL);
        WORD(seat, SEAT_LOCK) = (intptr_t)helper;
        WORD(seat, SEAT_SCRATCH) = (intptr_t)(helper->scratch = aligned(SCRATCH));
        if (!helper->scratch || pthread_create(&helper->thread, NULL, help, seat)) {
            free_helper(helper);
            break;
        }
        WORD(pool, POOL_HELPERS) = model->helper_count = number;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

hotlap_status NAMED(open)(const char *weights_path, int threads, model_t **opened) {
    if (opened) *opened = NULL;
    if (!opened || !weights_path || threads < 0 || threads > MOST_THREADS) return HOTLAP_BAD_ARGUMENT;
    if (!(HAS_INSTRUCTIONS)) return HOTLAP_WRONG_CPU;
    if (!threads) threads = (int)usual_threads();
    model_t *model = calloc(1, sizeof *model + (size_t)threads * sizeof(helper_t));
    if (!model) return HOTLAP_NO_MEMORY;
    pthread_mutex_init(&model->mutex, NULL);
    model->process = getpid();
    model->pool = aligned(2 * (size_t)threads * SEAT);
    model->weights = aligned(WEIGHTS_BYTES);
    hotlap_status status = model->pool && model->weights ? read_weights(weights_path, model->weights) : HOTLAP_NO_MEMORY;
    if (status) {
        int cause = errno;
        NAMED(close)(model);
        errno = cause;
        return status;
    }
    model->tables = &WORD(model->weights, TABLES);
    start_pool(model, threads);
    *opened = model;
    return HOTLAP_OK;
}

void NAMED(close)(model_t *model) {
    if (!model) return;
    for (helper_t *helper = model->helpers; helper < model->helpers + model->helper_count; helper++) {
        if (model->process == getpid()) {
            wake(helper, &helper->is_closed);
            pthread_join(helper->thread, NULL);
            free_helper(helper);
        } else { /* a forked child has none of the threads */
            free(helper->scratch);
        }
    }
    for (caller_t *caller; (caller = model->spare); free(caller)) {
        model->spare = caller->next;
        free(caller->workspace);
    }
    pthread_mutex_destroy(&model->mutex);
    free(model->pool);
    free(model->weights);
    free(model);
}

/* Shapes */

static size_t item_size(hotlap_type type) {
    return type == HOTLAP_INT64 || type == HOTLAP_FLOAT64 ? 8
           : type == HOTLAP_FLOAT32 || type == HOTLAP_INT32 ? 4
           : type == HOTLAP_INT16 ? 2 : 1;
}

/* Of the axes from `first` up to `last`, or SIZE_MAX if it overflows. */
static size_t product(size_t total, const int64_t *shape, int first, int last) {
    for (int axis = first; axis < last; axis++)
        if (__builtin_mul_overflow(total, shape[axis], &total)) return SIZE_MAX;
    return total;
}

#define BYTES(tensor) product(item_size((tensor).type), (tensor).shape, 0, (tensor).rank)

/* The row for these sizes or, where the batch is split, for as much of it as one schedule takes. */
static const int64_t *find(const model_t *model, const int64_t *sizes) {
    const int64_t *found = NULL;
    for (int64_t low = 0, high = ROWS; low < high;) {
        const int64_t middle = (low + high) / 2, *row = model->tables + middle * ROW;
        int axis = 0;
        while (axis < AXES && row[axis] == sizes[axis]) axis++;
        if (axis == AXES) return row;
        if (row[axis] > sizes[axis]) high = middle;
        else low = middle + 1, found = SPLITS && axis == AXES - 1 ? row : NULL;
    }
    return found;
}

/* Fills in `sizes`, with one for each free axis, and the outputs' types and shapes. */
static hotlap_status check_shapes(
    const model_t *model, const hotlap_input *inputs, size_t input_count, hotlap_output *outputs, size_t output_count,
    int64_t *sizes
) {
    if (!model || !inputs || !outputs || input_count != INPUTS || output_count != OUTPUTS) return HOTLAP_BAD_ARGUMENT;
    for (int at = 0; at < INPUTS; at++) {
        if (inputs[at].type != input_forms[at].type) return HOTLAP_BAD_ARGUMENT;
        if (inputs[at].rank != input_forms[at].rank) return HOTLAP_BAD_SHAPE;
        for (int axis = 0; axis < inputs[at].rank; axis++) {
            int64_t size = inputs[at].shape[axis], wanted = input_forms[at].shape[axis];
            if (wanted < 0 && !sizes[~wanted]) sizes[~wanted] = size;
            if (size < 1 || size != (wanted < 0 ? sizes[~wanted] : wanted)) return HOTLAP_BAD_SHAPE;
        }
    }
    const int64_t *row = find(model, sizes);
    if (!row || (SPLITS && sizes[BATCH] > LARGEST_BATCH)) return HOTLAP_BAD_SHAPE;
    for (int at = 0; at < OUTPUTS; at++) {
        const int64_t *described = row + ROW_OUTPUTS + at * (1 + RANK);
        hotlap_output *output = &outputs[at];
        output->type = output_forms[at].type, output->rank = (int)described[0];
        memcpy(output->shape, described + 1, RANK * sizeof *described);
        if (SPLITS) {
            int64_t *size = &output->shape[output_forms[at].batch_axis];
            *size = *size / row[BATCH] * sizes[BATCH];
        }
        if (BYTES(*output) == SIZE_MAX) return HOTLAP_BAD_SHAPE;
    }
    return HOTLAP_OK;
}

hotlap_status NAMED(output_shapes)(
    const model_t *model, const hotlap_input *inputs, size_t input_count, hotlap_output *outputs, size_t output_count
) {
    int64_t sizes[AXES + 1] = {0};
    hotlap_status status = check_shapes(model, inputs, input_count, outputs, output_count, sizes);
    for (int at = 0; !status && at < OUTPUTS; at++) outputs[at].bytes = BYTES(outputs[at]);
    return status;
}

static int overlap(const void *one, size_t bytes, const void *other, size_t other_bytes) {
    return (uintptr_t)one - (uintptr_t)other < other_bytes || (uintptr_t)other - (uintptr_t)one < bytes;
}

static int buffers_fit(const hotlap_input *inputs, const hotlap_output *outputs) {
    size_t bytes[INPUTS + OUTPUTS];
    const void *data[INPUTS + OUTPUTS];
    for (int at = 0; at < INPUTS + OUTPUTS; at++) {
        size_t given = at < INPUTS ? inputs[at].bytes : outputs[at - INPUTS].bytes;
        bytes[at] = at < INPUTS ? BYTES(inputs[at]) : BYTES(outputs[at - INPUTS]);
        data[at] = at < INPUTS ? inputs[at].data : outputs[at - INPUTS].data;
        if (!data[at] || bytes[at] == SIZE_MAX || given < bytes[at]) return 0;
        for (int other = 0; at >= INPUTS && other < at; other++)
            if (overlap(data[at], bytes[at], data[other], bytes[other])) return 0;
    }
    return 1;
}

/* Values, as in Route.out_of_bounds. These are inlined for each input, whose form is then constant. */

#define INLINE static inline __attribute__((always_inline))
#define READ(type) { type value; memcpy(&value, (const char *)data + at * sizeof value, sizeof value); return (double)value; }

INLINE double number(const void *data, hotlap_type type, size_t at) {
    switch (type) {
    case HOTLAP_FLOAT32: READ(float)
    case HOTLAP_FLOAT64: READ(double)
    case HOTLAP_INT64: READ(int64_t)
    case HOTLAP_INT32: READ(int32_t)
    case HOTLAP_INT16: READ(int16_t)
    case HOTLAP_INT8: READ(int8_t)
    default: READ(uint8_t)
    }
}

INLINE int has_quiet_row(const input_form *form, const hotlap_input *input, size_t count) {
    int axis = form->row_axis, is_one_row = form->rank < 2 || axis < 0;
    size_t rows = is_one_row ? 1 : (size_t)input->shape[axis];
    size_t run = is_one_row ? count : product(1, input->shape, axis + 1, form->rank);
    for (size_t row = 0; row < rows; row++) {
        double peak = -1; /* while it has only NaN */
        for (size_t start = row * run; start < count && peak < form->least_peak; start += rows * run)
            for (size_t at = start; at < start + run && peak < form->least_peak; at++) {
                double size = fabs(number(input->data, form->type, at));
                if (size > peak) peak = size;
            }
        if (peak >= 0 && peak < form->least_peak && !(form->with_zeros && peak == 0)) return 1;
    }
    return 0;
}

INLINE int values_fit(const input_form *form, const hotlap_input *input) {
    size_t count = product(1, input->shape, 0, form->rank);
    int is_outside = 0, has_number = 0;
    for (size_t at = 0; (form->is_bounded || form->is_finite || form->type == HOTLAP_BOOL) && at < count; at++) {
        double value = number(input->data, form->type, at);
        if (form->type == HOTLAP_BOOL) is_outside |= value > 1;
        if (form->is_finite) is_outside |= !(fabs(value) < INFINITY);
        if (form->is_bounded) is_outside |= (value < form->lowest) | (value > form->highest);
        if (form->is_bounded && !form->with_nan) is_outside |= value != value;
        has_number |= value == value;
    }
    for (size_t start = 0; form->columns && start < count; start += form->columns)
        for (size_t column = 0; column < form->columns; column++) {
            double value = number(input->data, form->type, start + column);
            is_outside |= (value < form->column_lows[column]) | (value > form->column_highs[column]);
        }
    if (is_outside || (form->is_bounded && !has_number)) return 0;
    for (size_t start = 0; form->settings && start < count * item_size(form->type); start += form->setting_bytes) {
        const char *setting = (const char *)input->data + start;
        size_t which = 0;
        while (memcmp(setting, form->seen + which * form->setting_bytes, form->setting_bytes))
            if (++which == form->settings) return 0;
    }
    return !(form->least_peak > 0 && has_quiet_row(form, input, count));
}

/* Calls */

static void lay_out(const model_t *model, caller_t *caller, const int64_t *row) {
    const int64_t *tables = model->tables, *form = tables + row[ROW_FORM], *own = tables + row[ROW_OWN];
    for (int64_t at = 0; at < row[ROW_LENGTH]; at++) caller->schedule[at] = form[at] < 0 ? own[~form[at]] : tables[form[at]];
    WORD(caller->schedule, SCHEDULE_POOL) = (intptr_t)model->pool;
    char *launch = (char *)caller->schedule + SCHEDULE_LAUNCHES, *end = (char *)(caller->schedule + row[ROW_LENGTH]);
    for (; launch < end; launch += WORD(launch, LAUNCH_BYTES))
        WORD(launch, LAUNCH_KERNEL) = (intptr_t)NAMED(code)[WORD(launch, LAUNCH_KERNEL)];
    caller->row = row;
}

/* Some rows of a tensor: `runs` runs of `bytes`, `stride` apart. More than one are copied together for the kernels. */
typedef struct {
    char *start;
    size_t runs, bytes, stride;
} piece_t;

#define PIECE(tensor, axis) piece(                                                                                     \
    (char *)(tensor).data, BYTES(tensor), (tensor).shape, axis, (size_t)first, (size_t)row[BATCH], (size_t)batch)

static piece_t piece(char *data, size_t bytes, const int64_t *shape, int axis, size_t first, size_t rows, size_t batch) {
    if (!SPLITS || axis < 0 || rows == batch) return (piece_t){data, 1, bytes, 0};
    size_t runs = product(1, shape, 0, axis), stride = bytes / runs;
    return (piece_t){data + stride / batch * first, runs, stride / batch * rows, stride};
}

static size_t room_for(piece_t piece) { return piece.runs > 1 ? (piece.runs * piece.bytes + 255) / 256 * 256 : 0; }

static hotlap_status run_rows(
    model_t *model, caller_t *caller, const int64_t *row, const hotlap_input *inputs, hotlap_output *outputs,
    int64_t first, int64_t batch
) {
    piece_t pieces[INPUTS + OUTPUTS];
    size_t bytes = (size_t)row[ROW_WORKSPACE];
    for (int at = 0; at < INPUTS + OUTPUTS; at++) {
        if (at < INPUTS) pieces[at] = PIECE(inputs[at], input_forms[at].batch_axis);
        else pieces[at] = PIECE(outputs[at - INPUTS], output_forms[at - INPUTS].batch_axis);
        bytes += room_for(pieces[at]);
    }
    if (caller->bytes < bytes) {
        free(caller->workspace);
        caller->bytes = (caller->workspace = aligned(bytes)) ? bytes : 0;
        if (!caller->bytes) return HOTLAP_NO_MEMORY;
    }
    if (caller->row != row) lay_out(model, caller, row);
    char *workspace = caller->workspace, *room = workspace + row[ROW_WORKSPACE];
    char **bases = (char **)(workspace + WORKSPACE_BASES), **arrays = bases + WORKSPACE + 1;
    float passed = 1; /* the model's own checks, if it has that last output */
    bases[0] = model->weights, bases[WORKSPACE] = workspace, arrays[INPUTS + OUTPUTS] = (char *)&passed;
    for (int at = 0; at < INPUTS + OUTPUTS; room += room_for(pieces[at++])) {
        piece_t p = pieces[at];
        arrays[at] = p.runs > 1 ? room : p.start;
        for (size_t run = 0; p.runs > 1 && at < INPUTS && run < p.runs; run++)
            memcpy(room + run * p.bytes, p.start + run * p.stride, p.bytes);
    }
    if (((int64_t (*)(int64_t *, char *))NAMED(code)[RUN_LAUNCHES])(caller->schedule, workspace) || passed == 0)
        return HOTLAP_BAD_VALUES;
    for (int at = INPUTS; at < INPUTS + OUTPUTS; at++) {
        piece_t p = pieces[at];
        for (size_t run = 0; p.runs > 1 && run < p.runs; run++)
            memcpy(p.start + run * p.stride, arrays[at] + run * p.bytes, p.bytes);
    }
    return HOTLAP_OK;
}

hotlap_status NAMED(run)(
    model_t *model, const hotlap_input *inputs, size_t input_count, hotlap_output *outputs, size_t output_count
) {
    int64_t sizes[AXES + 1] = {0};
    hotlap_status status = check_shapes(model, inputs, input_count, outputs, output_count, sizes);
    if (status) return status;
    if (!buffers_fit(inputs, outputs)) return HOTLAP_BAD_ARGUMENT;
    if (!(ALL_VALUES_FIT)) return HOTLAP_BAD_VALUES;

    pthread_mutex_lock(&model->mutex);
    caller_t *caller = model->spare;
    if (caller) model->spare = caller->next;
    pthread_mutex_unlock(&model->mutex);
    if (!caller && !(caller = calloc(1, sizeof *caller))) return HOTLAP_NO_MEMORY;

    const int64_t batch = sizes[BATCH];
    do { /* sizes[BATCH] counts the rows that are left */
        const int64_t *row = find(model, sizes);
        status = run_rows(model, caller, row, inputs, outputs, batch - sizes[BATCH], batch);
        sizes[BATCH] -= row[BATCH];
    } while (SPLITS && !status && sizes[BATCH]);

    pthread_mutex_lock(&model->mutex);
    caller->next = model->spare, model->spare = caller;
    pthread_mutex_unlock(&model->mutex);
    return status;
}

const char *NAMED(message)(hotlap_status status) {
    switch (status) {
    case HOTLAP_OK: return "ok";
    case HOTLAP_BAD_ARGUMENT: return "a pointer is null, a count or a type is wrong, or buffers are too short or overlap";
    case HOTLAP_BAD_SHAPE: return "the model was not exported for these shapes; its header lists those that it takes";
    case HOTLAP_BAD_VALUES: return "the model cannot vouch for these values, such as an index outside its table or a NaN";
    case HOTLAP_WRONG_CPU: return "this CPU lacks the instruction set " CPU_NAME "; export the plan with another --cpu";
    case HOTLAP_CANNOT_READ: return "the weights file cannot be read";
    case HOTLAP_BAD_WEIGHTS: return "the weights file is cut short, damaged, or another export's";
    case HOTLAP_NO_MEMORY: return "there is not enough memory";
    }
    return "that is no status";
}
