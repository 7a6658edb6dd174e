/* The codecs' loops for the CPU. Each reads its values once, a block at a time.
 *
 * They use nothing of Python's or torch's, so one build serves every version of both.
 * formats.py describes the bytes.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 128
#define HALF (BLOCK / 2)
#define EACH(i, count) for (int i = 0; i < (count); i++)
#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define KERNEL __attribute__((target_clones("avx2", "default")))
#else
#define KERNEL
#endif

#define SIZE_BITS 0x7fffffff
#define INFINITY_BITS 0x7f800000
#define LEAST_STEP 0x00800000 /* The smallest normal number, whose inverse is finite. */

typedef uint16_t __attribute__((aligned(1), may_alias)) loose16;

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE int32_t size_of(float value) { return bits_of(value) & SIZE_BITS; }

/* 16 random bits for each value of a block, from a hash of its place. */
INLINE void draw(uint32_t seed, int64_t at, uint32_t *restrict noise) {
    EACH(i, HALF) {
        uint32_t x = seed + (uint32_t)(at / 2) + i;
        x = (x ^ x >> 16) * 0x85ebca6bu;
        x = (x ^ x >> 13) * 0xc2b2ae35u;
        x ^= x >> 16;
        noise[i] = x & 0xffff;
        noise[i + HALF] = x >> 16;
    }
}

/* The block that begins at `at`. The last one is filled up with zeros, in `spare`. */
INLINE const float *block_at(const float *values, int64_t at, int64_t count, float *spare) {
    if (count - at >= BLOCK) return values + at;
    memset(spare, 0, 4 * BLOCK);
    return memcpy(spare, values + at, 4 * (count - at));
}

INLINE void put(const float *restrict block, float *restrict values, int64_t left, int add) {
    int count = left < BLOCK ? left : BLOCK;
    if (add)
        EACH(i, count) values[i] += block[i];
    else /* With a length that it knew, gcc would pick a string move, which is far slower. */
        memcpy(values, block, *(volatile int *)&count * 4);
}

/* bf16 */

KERNEL int64_t encode_bf16(const float *restrict values, int64_t count, loose16 *restrict data,
                           uint32_t seed) {
    uint32_t noise[BLOCK];
    for (int64_t at = 0; at < count; at += BLOCK) {
        draw(seed, at, noise);
        int length = count - at < BLOCK ? count - at : BLOCK;
        EACH(i, length) {
            uint32_t rounded = (bits_of(values[at + i]) + noise[i]) >> 16;
            data[at + i] = size_of(values[at + i]) > INFINITY_BITS ? 0x7fc0 : rounded;
        }
    }
    return 2 * count;
}

KERNEL void decode_bf16(const loose16 *restrict data, int64_t count, float *restrict values,
                        int add) {
    if (add)
        for (int64_t i = 0; i < count; i++) values[i] += float_of((uint32_t)data[i] << 16);
    else
        for (int64_t i = 0; i < count; i++) values[i] = float_of((uint32_t)data[i] << 16);
}

/* int8 and int4 */

/* Fills `codes` with whole numbers up to `most` in size, and returns their step as a bf16. */
INLINE uint16_t quantise(const float *restrict block, const uint32_t *restrict noise, int most,
                         int32_t *restrict codes) {
    int32_t top = 0;
    EACH(i, BLOCK) top = size_of(block[i]) > top ? size_of(block[i]) : top;
    int is_marked = top >= INFINITY_BITS, levels = most - is_marked;
    float finite[BLOCK];
    const float *source = block;
    if (is_marked) {
        top = 0;
        EACH(i, BLOCK) finite[i] = size_of(block[i]) < INFINITY_BITS ? block[i] : 0;
        EACH(i, BLOCK) top = size_of(finite[i]) > top ? size_of(finite[i]) : top;
        source = finite;
    }
    uint32_t step = (bits_of(float_of(top) / levels) + 0xffff) & 0xffff0000;
    step = step < LEAST_STEP ? LEAST_STEP : step;
    float inverse = 1 / float_of(step);
    EACH(i, BLOCK) {
        float scaled = source[i] * inverse;
        int32_t code = scaled + copysignf((int32_t)noise[i] * 0x1p-16f, scaled);
        code = code > levels ? levels : code;
        codes[i] = code < -levels ? -levels : code;
    }
    if (is_marked) EACH(i, BLOCK) {
        if (isinf(block[i])) codes[i] = block[i] > 0 ? most : -most;
        if (isnan(block[i])) codes[i] = -most - 1;
    }
    return step >> 16 | is_marked << 15;
}

INLINE int64_t encode_whole(const float *values, int64_t count, uint8_t *restrict data,
                            uint32_t seed, int bits) {
    int64_t blocks = (count + BLOCK - 1) / BLOCK, width = BLOCK * bits / 8;
    loose16 *steps = (loose16 *)(data + blocks * width);
    float spare[BLOCK];
    uint32_t noise[BLOCK];
    int32_t codes[BLOCK];
    for (int64_t at = 0; at < count; at += BLOCK, data += width) {
        draw(seed, at, noise);
        *steps++ = quantise(block_at(values, at, count, spare), noise, (1 << (bits - 1)) - 1, codes);
        if (bits == 8)
            EACH(i, BLOCK) data[i] = codes[i];
        else
            EACH(i, HALF) data[i] = (codes[i] & 15) | (uint32_t)codes[i + HALF] << 4;
    }
    return blocks * (width + 2);
}

INLINE void decode_whole(const int8_t *restrict data, int64_t count, float *values, int add,
                         int bits) {
    int64_t blocks = (count + BLOCK - 1) / BLOCK, width = BLOCK * bits / 8;
    const loose16 *steps = (const loose16 *)(data + blocks * width);
    int most = (1 << (bits - 1)) - 1;
    int32_t codes[BLOCK];
    float block[BLOCK];
    for (int64_t at = 0; at < count; at += BLOCK, data += width, steps++) {
        if (bits == 8)
            EACH(i, BLOCK) codes[i] = data[i];
        else
            EACH(i, HALF) codes[i] = ((data[i] & 15) ^ 8) - 8, codes[i + HALF] = data[i] >> 4;
        float step = float_of((uint32_t)(*steps & 0x7fff) << 16);
        EACH(i, BLOCK) block[i] = codes[i] * step;
        if (*steps >> 15) EACH(i, BLOCK) {
            if (codes[i] == most || codes[i] == -most) block[i] = codes[i] * INFINITY;
            if (codes[i] < -most) block[i] = NAN;
        }
        put(block, values + at, count - at, add);
    }
}

KERNEL int64_t encode_int8(const float *values, int64_t count, uint8_t *data, uint32_t seed) {
    return encode_whole(values, count, data, seed, 8);
}

KERNEL int64_t encode_int4(const float *values, int64_t count, uint8_t *data, uint32_t seed) {
    return encode_whole(values, count, data, seed, 4);
}

KERNEL void decode_int8(const int8_t *data, int64_t count, float *values, int add) {
    decode_whole(data, count, values, add, 8);
}

KERNEL void decode_int4(const int8_t *data, int64_t count, float *values, int add) {
    decode_whole(data, count, values, add, 4);
}

/* lossless */

enum { IS_EMPTY = 1, IS_SHORT = 2, HAS_OUTLIERS = 4, HAS_ALL_EXPONENTS = 8 };
enum { ZERO_EXPONENT = 14, OUTLIER = 15 };

KERNEL int64_t encode_lossless(const float *values, int64_t count, uint8_t *restrict data,
                               uint32_t unused_seed) {
    uint8_t *first = data, exponents[BLOCK], gaps[BLOCK];
    float spare[BLOCK];
    for (int64_t at = 0; at < count; at += BLOCK) {
        const float *block = block_at(values, at, count, spare);
        uint32_t any = 0;
        EACH(i, BLOCK) any |= bits_of(block[i]), exponents[i] = bits_of(block[i]) >> 23;
        if (!any) {
            *data++ = IS_EMPTY;
            continue;
        }
        uint8_t top = 0, outliers = 0;
        EACH(i, BLOCK) top = exponents[i] > top ? exponents[i] : top;
        EACH(i, BLOCK) {
            uint8_t gap = top - exponents[i], code = gap < ZERO_EXPONENT ? gap : OUTLIER;
            gaps[i] = exponents[i] ? code : ZERO_EXPONENT;
        }
        EACH(i, BLOCK) outliers += gaps[i] == OUTLIER;
        int kind = (any & 0xffff ? 0 : IS_SHORT) |
                   (outliers >= HALF ? HAS_ALL_EXPONENTS : outliers ? HAS_OUTLIERS : 0);
        *data++ = kind;
        if (!(kind & IS_SHORT)) {
            EACH(i, BLOCK) ((loose16 *)data)[i] = bits_of(block[i]);
            data += 2 * BLOCK;
        }
        EACH(i, BLOCK) data[i] = (bits_of(block[i]) >> 24 & 0x80) | (bits_of(block[i]) >> 16 & 0x7f);
        data += BLOCK;
        if (kind & HAS_ALL_EXPONENTS) {
            data = (uint8_t *)memcpy(data, exponents, BLOCK) + BLOCK;
            continue;
        }
        *data++ = top;
        EACH(i, HALF) data[i] = gaps[i] | gaps[i + HALF] << 4;
        data += HALF;
        for (uint8_t *gap = gaps; outliers--; gap++) {
            gap = memchr(gap, OUTLIER, gaps + BLOCK - gap);
            *data++ = exponents[gap - gaps];
        }
    }
    return data - first;
}

KERNEL void decode_lossless(const uint8_t *restrict data, int64_t count, float *values, int add) {
    static const uint16_t zeros[BLOCK];
    uint8_t exponents[BLOCK], gaps[BLOCK];
    float block[BLOCK];
    for (int64_t at = 0; at < count; at += BLOCK) {
        int kind = *data++;
        if (kind & IS_EMPTY) {
            if (!add) put(memset(block, 0, sizeof block), values + at, count - at, 0);
            continue;
        }
        const loose16 *low = kind & IS_SHORT ? zeros : (const loose16 *)data;
        const uint8_t *high = data + (kind & IS_SHORT ? 0 : 2 * BLOCK);
        data = high + BLOCK;
        if (kind & HAS_ALL_EXPONENTS) {
            memcpy(exponents, data, BLOCK);
            data += BLOCK;
        } else {
            uint8_t top = *data++, *gap = gaps;
            EACH(i, HALF) gaps[i] = data[i] & 15, gaps[i + HALF] = data[i] >> 4;
            data += HALF;
            EACH(i, BLOCK) exponents[i] = gaps[i] == ZERO_EXPONENT ? 0 : top - gaps[i];
            while (kind & HAS_OUTLIERS && (gap = memchr(gap, OUTLIER, gaps + BLOCK - gap)))
                exponents[gap++ - gaps] = *data++;
        }
        EACH(i, BLOCK) {
            uint32_t upper = (high[i] & 0x80) << 8 | exponents[i] << 7 | (high[i] & 0x7f);
            block[i] = float_of(upper << 16 | low[i]);
        }
        put(block, values + at, count - at, add);
    }
}
