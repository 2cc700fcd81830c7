// From a checkpoint's rows to panels, and back to floats.
#pragma once

#include "core/views.h"

namespace moeray {

// Packs up to 32 rows, and fills the panel's other rows with zero weights.
using Packer = void (*)(Rows<const uint8_t> source, int columns, uint8_t* panel);

// Lossless if the formats are the same. Otherwise floats are rounded to Q8_0, Q4_0 or 16 bits.
Packer packer(int source_format, int packed_format);

void unpack_row(const Matrix& matrix, int row, float* out);

}  // namespace moeray
