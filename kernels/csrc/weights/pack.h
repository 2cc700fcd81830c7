// From a checkpoint's rows to panels.
#pragma once

#include "core/views.h"

namespace moeray {

// Packs `columns` columns from `first` on, of up to 32 whole stored rows. It fills the panel's
// other rows with zero weights.
using Packer = void (*)(Rows<const uint8_t> source, int first, int columns, uint8_t* panel);

// Lossless if the format is the type's own. Otherwise floats are rounded to Q8_0, Q4_0 or 16 bits.
Packer packer(int type, int format);

}  // namespace moeray
