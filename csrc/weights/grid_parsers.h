// Parsers of IQ1 to IQ3, whose blocks hold indices into a grid. A point of it is 4 or 8 weights.
#pragma once

#include <vector>

#include "block_parsers.h"

namespace tt {

struct Grid {
  size_t num_points, width;
  std::vector<uint8_t> ranks = {};  // [point][width]; empty until set_grid
};

namespace {

Grid iq1_grid = {2048, 8}, iq2_xxs_grid = {256, 8}, iq2_xs_grid = {512, 8}, iq2_s_grid = {1024, 8},
     iq3_xxs_grid = {256, 4}, iq3_s_grid = {512, 4};

// Eight codes are worked on at once, as the bytes of one number.
constexpr uint64_t kEachByte = 0x0101010101010101;

uint64_t point(const Grid& grid, int index) { return read<uint64_t>(&grid.ranks[8 * index]); }

uint64_t two_points(const Grid& grid, int first, int second) {
  const uint64_t high = read<uint32_t>(&grid.ranks[4 * second]);
  return read<uint32_t>(&grid.ranks[4 * first]) | high << 32;
}

void write_eight(uint64_t codes, int index, Superblock& to) {
  std::memcpy(to.codes + 8 * index, &codes, sizeof codes);
}

// Codes of `Bits` bits that rise with the value, from magnitudes' ranks and a bit for each
// negative.
template <int Bits>
uint64_t with_signs(uint64_t ranks, uint8_t signs) {
  const uint64_t own_bits = signs * kEachByte & 0x8040201008040201;
  const uint64_t is_negative = (own_bits + 127 * kEachByte) >> 7 & kEachByte;
  return (ranks | kEachByte << (Bits - 1)) ^ is_negative * ((1 << Bits) - 1);
}

// Seven signs are stored, and the eighth makes the number of negatives even.
uint8_t even_signs(uint32_t bits) { return (bits & 127) | __builtin_parity(bits & 127) << 7; }

// Eight words, `stride` bytes apart, each have a scale above four times seven signs.
void read_scales_above_signs(Bytes words, int stride, Superblock& to) {
  for (int i = 0; i < 4; i++, words += 2 * stride)
    to.scales[i] = words[3] >> 4 | (words[stride + 3] & 0xf0);
}

void parse_iq2_xxs(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  for (int i = 0; i < 32; i++) {
    Bytes group = block + 2 + i / 4 * 8;
    const uint8_t signs = even_signs(read<uint32_t>(group + 4) >> i % 4 * 7);
    write_eight(with_signs<3>(point(iq2_xxs_grid, group[i % 4]), signs), i, to);
  }
  read_scales_above_signs(block + 6, 8, to);
}

void parse_iq2_xs(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  for (int i = 0; i < 32; i++) {
    const uint16_t both = read<uint16_t>(block + 2 + 2 * i);
    write_eight(with_signs<3>(point(iq2_xs_grid, both & 511), even_signs(both >> 9)), i, to);
  }
  std::copy_n(block + 66, 8, to.scales);
}

void parse_iq2_s(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  for (int i = 0; i < 32; i++) {
    const int index = block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8;
    write_eight(with_signs<3>(point(iq2_s_grid, index), block[34 + i]), i, to);
  }
  std::copy_n(block + 74, 8, to.scales);
}

void parse_iq3_xxs(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  for (int i = 0; i < 32; i++) {
    const uint64_t ranks = two_points(iq3_xxs_grid, block[2 + 2 * i], block[3 + 2 * i]);
    const uint8_t signs = even_signs(read<uint32_t>(block + 66 + i / 4 * 4) >> i % 4 * 7);
    write_eight(with_signs<4>(ranks, signs), i, to);
  }
  read_scales_above_signs(block + 66, 4, to);
}

// The values are the odd numbers from -15 to 15, which are twice (code - 7.5).
void parse_iq3_s(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  for (int i = 0; i < 32; i++) {
    const int ninth_bits = block[66 + i / 4] >> i % 4 * 2;
    const uint64_t ranks = two_points(iq3_s_grid, block[2 + 2 * i] | (ninth_bits & 1) << 8,
                                      block[3 + 2 * i] | (ninth_bits & 2) << 7);
    write_eight(with_signs<4>(ranks, block[74 + i]), i, to);
  }
  for (int g = 0; g < 8; g++) to.scales[g] = 2 * (2 * (block[106 + g / 2] >> g % 2 * 4 & 15) + 1);
}

// The values are -1, 0 and 1, and each 32 of them are moved up or down by 1/8. Those that move down
// are negated along with their scale, so that every value is code - 7/8.
void parse_iq1_s(Bytes block, int, Superblock& to) {
  to.super_scale = read<uint16_t>(block);
  for (int g = 0; g < 8; g++) {
    const uint16_t fields = read<uint16_t>(block + 34 + 2 * g);
    const bool moves_down = fields >> 15;
    to.scales[g] = (2 * (fields >> 12 & 7) + 1) * (moves_down ? -1 : 1);
    for (int i = 0; i < 4; i++) {
      const uint64_t ranks = point(iq1_grid, block[2 + 4 * g + i] | (fields >> 3 * i & 7) << 8);
      write_eight(moves_down ? 2 * kEachByte - ranks : ranks, 4 * g + i, to);
    }
  }
}

// Here each 8 values move on their own, so the direction becomes a code's third bit. Four words
// each hold four scales of 3 bits, under a quarter of the super scale.
void parse_iq1_m(Bytes block, int, Superblock& to) {
  for (int i = 0; i < 32; i++) {
    const int fields = block[32 + i / 2] >> i % 2 * 4;
    const uint64_t ranks = point(iq1_grid, block[i] | (fields & 7) << 8);
    write_eight(ranks | (fields >> 1 & 4) * kEachByte, i, to);
  }
  to.super_scale = 0;
  for (int i = 0; i < 4; i++) {
    const uint16_t word = read<uint16_t>(block + 48 + 2 * i);
    to.super_scale |= word >> 12 << 4 * i;
    to.scales[2 * i] = (word & 7) | (word >> 3 & 7) << 4;
    to.scales[2 * i + 1] = (word >> 6 & 7) | (word >> 9 & 7) << 4;
  }
}

}  // namespace
}  // namespace tt
