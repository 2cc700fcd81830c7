// From panels back to floats, one weight at a time.
#pragma once

#include "core/views.h"

namespace moeray {

void unpack_row(const Matrix& matrix, int row, float* out);

}  // namespace moeray
