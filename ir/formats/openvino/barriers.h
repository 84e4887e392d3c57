// OpenVINO moves each scale that it finds down the graph, and fuses it, in ways that are not all
// right. A layer that is not known to take a scale well gets a barrier: the Maximum of a value and
// itself, which is a copy that no pass looks through.
#pragma once

#include "lowbit/ir/graph.h"

namespace lowbit::openvino {

// What a graph of layers has in it.
struct Holdings {
  // A FakeQuantize of 8 bits. Without one, OpenVINO moves no scales and finds no integer layers.
  bool quantizer = false;
  bool fake_quantizer = false;  // One that gives reals.
  bool integer_layer = false;
  int float_layers = 0;   // Of integers, for which OpenVINO has no kernel.
  int barred_layers = 0;  // Quantized, but kept in f32 by a barrier.
  int split_layers = 0;   // So that they cannot saturate.

  // Whether the layers are fake-quantized, for OpenVINO to lower. A barrier would prevent that.
  bool unlowered() const { return fake_quantizer && !integer_layer; }
};

absl::Status AddBarriers(Graph& layers, Holdings& holds, bool assumes_vnni);

}  // namespace lowbit::openvino
