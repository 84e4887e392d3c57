#include "lowbit/ir/formats/overhang.h"

#include <algorithm>

namespace lowbit {

bool DropsLastWindow(const WindowAxis& axis) {
  if (!axis.input.known()) return false;
  const int64_t padding_start = axis.pad_begin + axis.input.value();
  const int64_t room = padding_start + axis.pad_end - axis.span();
  return (room + axis.stride - 1) / axis.stride * axis.stride >= padding_start;
}

bool PadOverhang(Pool& pool, const Shape& x) {
  const std::optional<WindowAxes> axes = pool.Geometry(x);
  if (!axes) return false;
  Ints pads;
  for (const WindowAxis& axis : *axes) {
    int64_t pad = axis.pad_end + axis.stride - 1;
    if (axis.input.known() && axis.stride > 1) {
      const int64_t reach = (axis.output.value() - 1) * axis.stride + axis.span() - axis.pad_begin;
      pad = std::max<int64_t>(reach - axis.input.value(), 0);
    } else if (axis.stride > 1 && pad >= axis.span()) {
      return false;  // At some extents, a window would start in the padding.
    }
    pads.push_back(pad);
  }
  pool.ceil_mode = false;
  pool.window.pads_end = std::move(pads);
  return true;
}

}  // namespace lowbit
