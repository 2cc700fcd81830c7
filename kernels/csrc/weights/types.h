// The types in which checkpoints store weights. Each is read, without loss, into one format.
#pragma once

#include <string_view>

#include "core/layouts.h"
#include "weights/readers/interleaved.h"

namespace moeray {

constexpr int format_named(std::string_view name) {
  for (int format = 0; format < kFormatCount; ++format) {
    if (name == kFormats[format].name) return format;
  }
  return -1;
}

struct Type {
  const char* name;
  int gguf_id;
  const char* format;
  int block_bytes;  // of one row, for the columns of one of the format's blocks
  void (*read)(const uint8_t*, Block&) = nullptr;  // floats need none
  int row_scale_bytes = 0;                         // before each row's blocks
  int interleaved_rows = 1;                        // whose scales also come first, together
  void (*read_interleaved)(readers::Interleaved, Block&) = nullptr;

  constexpr const Layout& layout() const { return kFormats[format_named(format)].layout; }
};

constexpr int kNoId = -1;  // its blocks are made by joining a tensor of scales to one of codes

// clang-format off
inline constexpr Type kTypes[] = {
    {"F32",         0,     "F32",     128},
    {"F16",         1,     "F16",     64},
    {"BF16",        30,    "BF16",    64},
    {"FP8",         kNoId, "FP8",     132},
    {"INT4",        kNoId, "INT4",    18,  readers::int4},
    {"NVFP4",       kNoId, "NVFP4",   76,  readers::nvfp4},
    {"MXFP4",       39,    "MXFP4",   17,  readers::mxfp4},
    {"Q2_0",        42,    "Q2_0",    18,  readers::q2_0},
    {"Q4_0",        2,     "Q4_0",    18,  readers::q4_0},
    {"Q4_1",        3,     "Q4_1",    20,  readers::q4_1},
    {"Q5_0",        6,     "Q5_0",    22,  readers::q5_0},
    {"Q5_1",        7,     "Q5_1",    24,  readers::q5_1},
    {"Q8_0",        8,     "Q8_0",    34,  readers::q8_0},
    {"Q2_K",        10,    "Q2_K",    84,  readers::q2_k},
    {"Q3_K",        11,    "Q3_K",    110, readers::q3_k},
    {"Q4_K",        12,    "Q4_K",    144, readers::q4_k},
    {"Q5_K",        13,    "Q5_K",    176, readers::q5_k},
    {"Q6_K",        14,    "Q6_K",    210, readers::q6_k},
    {"IQ1_S",       19,    "IQ1_S",   50,  readers::iq1_s},
    {"IQ1_M",       29,    "IQ1_M",   56,  readers::iq1_m},
    {"IQ2_XXS",     16,    "IQ2_XXS", 66,  readers::iq2_xxs},
    {"IQ2_XS",      17,    "IQ2_XS",  74,  readers::iq2_xs},
    {"IQ2_S",       22,    "IQ2_S",   82,  readers::iq2_s},
    {"IQ3_XXS",     18,    "IQ3_XXS", 98,  readers::iq3_xxs},
    {"IQ3_S",       21,    "IQ3_S",   110, readers::iq3_s},
    {"IQ4_NL",      20,    "IQ4_NL",  18,  readers::q4_0},
    {"IQ4_XS",      23,    "IQ4_XS",  136, readers::iq4_xs},

    {"Q6_0",        133,   "Q6_0",    26,  readers::q6_0},
    {"IQ2_K",       137,   "IQ2_K",   76,  readers::iq2_k},
    {"IQ3_K",       138,   "IQ3_K",   110, readers::iq3_k},
    {"IQ4_K",       139,   "IQ4_K",   144, readers::iq4_k},
    {"IQ5_K",       140,   "IQ5_K",   176, readers::iq5_k},
    {"IQ6_K",       141,   "IQ6_K",   212, readers::iq6_k},
    {"IQ2_KS",      145,   "IQ2_KS",  70,  readers::iq2_ks,  2},
    {"IQ2_KL",      157,   "IQ2_KL",  86,  readers::iq2_kl,  2},
    {"IQ3_KS",      156,   "IQ3_KS",  102, readers::iq3_ks,  2},
    {"IQ4_KSS",     146,   "IQ4_KS",  128, readers::iq4_kss, 4},
    {"IQ4_KS",      144,   "IQ4_KS",  136, readers::iq4_ks,  4},
    {"IQ5_KS",      152,   "IQ5_KS",  168, readers::iq5_ks,  4},
    {"IQ1_KT",      158,   "IQ1_KT",  56,  readers::iq1_kt,  4},
    {"IQ2_KT",      153,   "IQ2_KT",  68,  readers::iq2_kt,  4},
    {"IQ3_KT",      154,   "IQ3_KT",  100, readers::iq3_kt,  4},
    {"IQ4_KT",      155,   "IQ4_KT",  128, readers::iq4_kt,  4},

    {"MXFP4_R8",    353,   "MXFP4",   17,  nullptr, 0, 8, readers::mxfp4_r8},
    {"Q4_0_R8",     202,   "Q4_0",    18,  nullptr, 0, 8, readers::q4_0_r8},
    {"Q5_0_R4",     206,   "Q5_0",    22,  nullptr, 0, 4, readers::q5_0_r4},
    {"Q6_0_R4",     233,   "Q6_0",    26,  nullptr, 0, 4, readers::q6_0_r4},
    {"Q8_0_R8",     208,   "Q8_0",    34,  nullptr, 0, 8, readers::q8_r8<32>},
    {"Q2_K_R4",     210,   "Q2_K",    84,  nullptr, 0, 4, readers::q2_k_r4},
    {"Q3_K_R4",     211,   "Q3_K",    110, nullptr, 0, 4, readers::q3_k_r4},
    {"Q4_K_R4",     212,   "Q4_K",    144, nullptr, 0, 4, readers::q4_k_r4},
    {"Q5_K_R4",     213,   "Q5_K",    176, nullptr, 0, 4, readers::q5_k_r4},
    {"Q6_K_R4",     214,   "Q6_K",    210, nullptr, 0, 4, readers::q6_k_r4},
    {"Q8_K_R8",     399,   "Q8_K_R8", 258, nullptr, 0, 8, readers::q8_r8<256>},
    {"IQ1_S_R4",    219,   "IQ1_S",   48,  nullptr, 2, 4, readers::iq1_s_r4},
    {"IQ1_M_R4",    229,   "IQ1_M",   56,  nullptr, 2, 4, readers::iq1_m_r4},
    {"IQ2_XXS_R4",  216,   "IQ2_XXS", 66,  nullptr, 0, 4, readers::iq2_xxs_r4},
    {"IQ2_XS_R4",   217,   "IQ2_XS",  74,  nullptr, 0, 4, readers::iq2_xs_r4},
    {"IQ2_S_R4",    222,   "IQ2_S",   82,  nullptr, 0, 4, readers::iq2_s_r4},
    {"IQ3_XXS_R4",  218,   "IQ3_XXS", 98,  nullptr, 0, 4, readers::iq3_xxs_r4},
    {"IQ3_S_R4",    221,   "IQ3_S",   110, nullptr, 0, 4, readers::iq3_s_r4},
    {"IQ4_NL_R4",   220,   "IQ4_NL",  18,  nullptr, 0, 4, readers::iq4_nl_r4},
    {"IQ4_XS_R8",   223,   "IQ4_XS",  136, nullptr, 0, 8, readers::iq4_xs_r8},
    {"IQ2_K_R4",    337,   "IQ2_K",   76,  nullptr, 0, 4, readers::iq2_k_r4},
    {"IQ3_K_R4",    338,   "IQ3_K",   110, nullptr, 0, 4, readers::iq3_k_r4},
    {"IQ4_K_R4",    339,   "IQ4_K",   144, nullptr, 0, 4, readers::iq4_k_r4},
    {"IQ5_K_R4",    340,   "IQ5_K",   176, nullptr, 0, 4, readers::iq5_k_r4},
    {"IQ4_KS_R4",   344,   "IQ4_KS",  136, nullptr, 4, 4, readers::iq4_ks_r4},
    {"IQ5_KS_R4",   352,   "IQ5_KS",  168, nullptr, 4, 4, readers::iq5_ks_r4},
};
// clang-format on

constexpr int kTypeCount = sizeof(kTypes) / sizeof(Type);

constexpr int type_named(std::string_view name) {
  for (int type = 0; type < kTypeCount; ++type) {
    if (name == kTypes[type].name) return type;
  }
  return -1;
}

}  // namespace moeray
