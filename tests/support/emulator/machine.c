// Runs a translated kernel over its grid. The threads of a block are fibres that switch where they wait.
#include "machine.h"

#include <stdlib.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 17, SEEN_SLOTS = 1 << 22 };

typedef void Kernel(const Position *, void **);
typedef struct {
    void *resume[5];
    Position position;
    const u32 *awaited;  // The thread sleeps while this counter has the value `seen`.
    u32 seen, finished, visits[SITES];
} Thread;
typedef struct { u32 arrived, round, values[2][32]; } Warp;
typedef struct { u32 thread, barrier_round, warp_round; } Write;

Allocation allocations[ALLOCATIONS];
u64 counts[COUNTERS], fault_address;
int watching, interleaving;

static Thread threads[MOST_THREADS];
static Warp warps[MOST_THREADS / 32];
static u8 shared[SHARED_BYTES] __attribute__((aligned(16)));
static Write last_writes[SHARED_BYTES];
static Kernel *kernel;
static void **arguments, *scheduler[5];
static u32 current, running, at_barrier, barrier_round, block_start, fibres, on_fibres, shared_limit;
static const char *fault;

static u32 random_below(u32 bound) {
    static u64 state = 1;
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return (state >> 32) * bound >> 32;
}

static void shuffle(u32 *order, u32 count) {
    for (u32 i = 0; i < count; i++) {
        u32 j = random_below(i + 1);
        order[i] = order[j];
        order[j] = i;
    }
}

static void *report(const char *what, u64 address) {
    static u64 sink[4];
    if (!fault) fault = what, fault_address = address;
    return memset(sink, 0, sizeof sink);
}

void *bad_access(u64 address) { return report("illegal memory access", address); }
void trap(void) { report("trap", 0); }

// Switching threads

static __attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }
static __attribute__((noinline)) void switch_to(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void sleep_on(const u32 *counter) {
    Thread *thread = &threads[current];
    thread->awaited = counter;
    thread->seen = counter ? *counter : 0;
    switch_to(thread->resume, scheduler);
}

static int release_barrier(void) {
    if (at_barrier < running) return 0;
    at_barrier = 0;
    barrier_round++;
    return 1;
}

void barrier(void) {
    at_barrier++;
    if (!release_barrier()) sleep_on(&barrier_round);
}

// Waits for the lanes in `mask`, and returns the values of all. Rounds alternate between two rows, so a lane
// that runs ahead does not overwrite what the others have yet to read.
const u32 *exchange(u32 value, u32 mask) {
    Warp *warp = &warps[current / 32];
    u32 *values = warp->values[warp->round % 2];
    values[current % 32] = value;
    if (++warp->arrived < __builtin_popcount(mask)) sleep_on(&warp->round);
    else warp->arrived = 0, warp->round++;
    return values;
}

static void run_thread_forever(void) {
    for (;;) {
        sleep_on(NULL);
        kernel(&threads[current].position, arguments);
        threads[current].finished = 1;
        running--;
        release_barrier();
    }
}

static void add_fibre(void) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&context, run_thread_forever, 0);
    current = fibres++;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Memory

void *shared_at(u64 offset, u64 bytes, Access access) {
    if (offset + bytes > shared_limit || offset % bytes) return report("illegal shared memory access", offset);
    Write *last = &last_writes[offset], now = {current, barrier_round, warps[current / 32].round};
    int warp_synchronised = last->thread / 32 == current / 32 && last->warp_round != now.warp_round;
    if (access == LOAD && last->thread != current && last->barrier_round == barrier_round && !warp_synchronised)
        report("shared memory read without a barrier since another thread wrote it", offset);
    if (access == STORE)
        for (u64 i = 0; i < bytes; i++) last[i] = now;
    return shared + offset;
}

void *generic_at(u64 address, u64 bytes, Access access, u32 site) {
    if (address - SHARED_WINDOW < SHARED_BYTES) return shared_at(address - SHARED_WINDOW, bytes, access);
    int on_stack = address - (u64)&address < STACK_BYTES;
    return on_stack ? (void *)address : global_at(address, bytes, access, site);
}

// Returns whether this block has not met `key` before.
static int is_new(u64 key) {
    static struct { u64 key; u32 block; } seen[SEEN_SLOTS];
    for (u64 probes = 0, slot = key * 0x9e3779b97f4a7c15ull >> 42; probes < 1000; probes++, slot++) {
        __auto_type entry = &seen[slot % SEEN_SLOTS];
        if (entry->block != block_start) return entry->block = block_start, entry->key = key, 1;
        if (entry->key == key) return 0;
    }
    return !report("too many accesses in one block to count", 0);
}

// A warp's request is taken to be the n-th visit of each of its lanes to one instruction. It moves every
// 32-byte sector that any of them touches.
void watch(u64 address, Access access, u32 site) {
    if (interleaving) {
        if (random_below(2)) sleep_on(NULL);
        return;
    }
    u64 request = ((u64)threads[current].visits[site]++ * SITES + site) * 32 + current / 32;
    counts[LOAD_REQUESTS + access] += is_new(request);
    counts[LOAD_SECTORS + access] += is_new(request * 0xd1342543de82ef95ull + address / 32);
}

// Launching

static void run_block(Position position) {
    u32 order[MOST_THREADS];
    shuffle(order, position.threads);
    block_start = ++barrier_round;
    running = position.threads;
    for (u32 t = 0; t < position.threads; t++) {
        position.thread = t;
        threads[t].position = position;
        threads[t].finished = 0;
        if (watching && !interleaving) memset(threads[t].visits, 0, sizeof threads[t].visits);
    }
    memset(shared, 0xff, shared_limit);
    for (u32 i = 0; !on_fibres && i < position.threads; i++, running--)
        kernel(&threads[current = order[i]].position, arguments);
    for (int moved = 1; running && moved;) {
        moved = 0;
        for (u32 i = 0; i < position.threads; i++) {
            Thread *thread = &threads[current = order[i]];
            if (thread->finished || (thread->awaited && *thread->awaited == thread->seen)) continue;
            moved = 1;
            switch_to(scheduler, thread->resume);
        }
    }
    if (running) {
        report("deadlock", 0);
        // The stuck fibres are abandoned.
        fibres = at_barrier = 0;
        memset(warps, 0, sizeof warps);
    }
}

// Runs `sampled` of the blocks, chosen at random. Returns the first fault, or NULL.
const char *launch(Kernel *entry, void **values, u32 blocks, u32 sampled, u32 size, u32 shared_bytes, int waits) {
    kernel = entry, arguments = values, fault = NULL, shared_limit = shared_bytes;
    on_fibres = waits || interleaving;
    while (on_fibres && fibres < size) add_fibre();
    u32 *order = malloc(blocks * sizeof *order);
    shuffle(order, blocks);
    for (u32 i = 0; i < sampled && !fault; i++) run_block((Position){0, order[i], size, blocks});
    free(order);
    return fault;
}
