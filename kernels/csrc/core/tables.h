// The values that codes stand for, where they are not evenly spaced.
#pragma once

#include <cstdint>

namespace moeray {

enum class Table {
  kNone,
  kNonLinear2,
  kNonLinear3,
  kNonLinear4,
  kNonLinear5,
  kNonLinear6,
  kPairs,
  kFloat4,
  kIq1,
  kIq2,
  kIq3Xxs,
  kIq3,
  kOdd,
  kSigned,
  kUnsigned,
};

constexpr int kScaleZero = 128;  // of a table of sub-scales

// Indexed by Table. Entries include the layout's zero.
// clang-format off
inline constexpr uint8_t kTables[][64] = {
    {},
    {1, 19, 33, 49},
    {1, 24, 41, 54, 65, 77, 92, 111},
    {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
    {2, 14, 25, 36, 45, 54, 63, 71, 78, 85, 92, 98, 104, 110, 116, 122,
     127, 133, 139, 145, 151, 157, 164, 171, 179, 187, 196, 205, 215, 225, 237, 249},
    {1, 7, 13, 19, 24, 30, 35, 40, 44, 49, 54, 58, 62, 66, 70, 74,
     77, 81, 84, 88, 91, 94, 97, 100, 103, 106, 109, 112, 115, 117, 120, 123,
     126, 128, 131, 134, 137, 140, 142, 145, 148, 151, 155, 158, 161, 164, 168, 172,
     175, 179, 183, 187, 191, 196, 200, 205, 210, 215, 220, 226, 231, 237, 243, 249},
    {1, 1, 24, 24, 24, 24, 41, 41, 41, 41, 41, 54, 54, 54, 54, 65,
     65, 65, 65, 65, 77, 77, 77, 77, 77, 92, 92, 92, 92, 92, 111, 111,
     41, 77, 1, 54, 77, 111, 24, 41, 65, 77, 92, 1, 65, 77, 111, 41,
     54, 65, 77, 92, 24, 41, 54, 65, 77, 1, 41, 65, 92, 111, 41, 77},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {2, 10, 18, 0, 0, 8, 16},
    {72, 89, 107, 0, 0, 0, 0, 0, 56, 39, 21},
    {68, 76, 84, 92, 100, 108, 116, 126, 60, 52, 44, 36, 28, 20, 12, 2},
    {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0},
    {129, 131, 133, 135, 137, 139, 141, 143, 145, 147, 149, 151, 153, 155, 157, 159},
    {120, 121, 122, 123, 124, 125, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135},
    {128, 129, 130, 131, 132, 133, 134, 135, 136, 137, 138, 139, 140, 141, 142, 143},
};
// clang-format on

// A trellis has no table. Its state starts at a seed plus this, and each step multiplies it.
// A value is the sum of the low six bits of the state's four bytes, plus 2.
constexpr uint32_t kTrellisStart = 4096, kTrellisMask = 0x3f3f3f3f;
constexpr int kTrellisOffset = 2;

constexpr uint32_t trellis_factor(int steps) {
  return steps ? 0xcbac1fed * trellis_factor(steps - 1) : 1;
}

}  // namespace moeray
