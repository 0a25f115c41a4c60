// What translated kernels see of the machine. Registers hold bits, and each instruction reinterprets them.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8, pred;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define REINTERPRET(name, To, From) \
    INLINE To name(From x) { return (union { From from; To to; }){x}.to; }
REINTERPRET(as_f32, f32, u32)
REINTERPRET(as_f64, f64, u64)
REINTERPRET(from_f32, u32, f32)
REINTERPRET(from_f64, u64, f64)

// A device address is DEVICE | allocation << OFFSET_BITS | offset, which the host cannot dereference.
// A module's own variables are host addresses marked MODULE.
#define DEVICE (1ull << 62)
#define MODULE (1ull << 61)

typedef enum { LOAD, STORE, ATOMIC } Access;
typedef struct { u8 *memory; u64 size; } Allocation;
typedef struct { u32 thread, block, threads, blocks; } Position;

extern Allocation allocations[];
extern u64 counts[];
extern int watching;

void *bad_access(u64 address);
void watch(u64 address, Access access, u32 site);
void *shared_at(u64 offset, u64 bytes, Access access);
void trap(void);
void barrier(void);
const u32 *exchange(u32 value, u32 mask);

INLINE void *global_at(u64 address, u64 bytes, Access access, u32 site) {
    if (address / MODULE == 1) return (void *)(address - MODULE);
    u64 number = (address - DEVICE) >> OFFSET_BITS, offset = address % (1ull << OFFSET_BITS);
    if (number >= ALLOCATIONS || offset + bytes > allocations[number].size || address % bytes)
        return bad_access(address);
    if (watching) watch(address, access, site);
    return allocations[number].memory + offset;
}

// Shared memory is seen at the lowest generic addresses above SHARED_WINDOW, and local memory is the C stack.
#define SHARED_WINDOW (1ull << 20)
void *generic_at(u64 address, u64 bytes, Access access, u32 site);

// Keeps gcc from fusing an instruction whose rounding is explicit with the next one.
#define ROUNDED(x) __builtin_assoc_barrier(x)

#define SATURATE(x, low, high, if_nan) \
    ({ f64 v = (x); v != v ? (if_nan) : v <= (low) ? (low) : v >= (high) ? (high) : (__typeof__(high))v; })

INLINE f32 round_down(long double exact) {
    f32 nearest = exact;
    return nearest > exact ? nextafterf(nearest, -INFINITY) : nearest;
}

INLINE f32 flush_subnormal(f32 x) { return fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        u8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        result |= (u32)(selectors & 8 ? (u8)((s8)byte >> 7) : byte) << 8 * i;
    }
    return result;
}

INLINE u32 reverse_bits(u32 x) {
    u32 result = 0;
    for (int i = 0; i < 32; i++, x >>= 1) result = result << 1 | (x & 1);
    return result;
}

// Returns the lane that `shfl` reads, or -1 if that is outside the segment which `packed` describes.
enum { SHFL_up, SHFL_down, SHFL_bfly, SHFL_idx };
INLINE int source_lane(int mode, int lane, u32 argument, u32 packed) {
    int segment = packed >> 8 & 31, start = lane & segment, bound = start | (packed & 31 & ~segment);
    int b = argument & 31;
    int source = (int[]){lane - b, lane + b, lane ^ b, start | (b & ~segment)}[mode];
    return (mode == SHFL_up ? source >= bound : source <= bound) ? source : -1;
}

INLINE u32 ballot(u32 vote, u32 mask) {
    const u32 *votes = exchange(vote, mask);
    u32 result = 0;
    for (int lane = 0; lane < 32; lane++) result |= (votes[lane] & 1) << lane;
    return result & mask;
}
