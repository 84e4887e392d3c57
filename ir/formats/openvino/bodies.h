// The graphs within a layer, and the port maps that wire them up.
#pragma once

#include <map>
#include <pugixml.hpp>
#include <string>

#include "lowbit/ir/formats/openvino/layer.h"

namespace lowbit::openvino {

struct ReadBody {
  Graph graph;
  // By the id of its layer, the position of a parameter or result when both are counted in turn.
  absl::flat_hash_map<int64_t, int> positions;

  // Of the layer whose id is in `attribute`.
  absl::StatusOr<int> PositionOf(pugi::xml_node entry, const char* attribute) const;
};

// By the name of their element, such as "then_body".
using Bodies = std::map<std::string, ReadBody>;

// The attributes and bodies of any layer, as an opaque op holds them.
absl::StatusOr<std::vector<OpaqueAttribute>> OpaqueAttributes(pugi::xml_node xml, Bodies&& bodies);

// Adds an If, Loop or TensorIterator. Returns no values if our ops cannot express it.
absl::StatusOr<Values> ImportControlFlow(pugi::xml_node xml, const Bodies& bodies,
                                         ImportCall& layer);

}  // namespace lowbit::openvino
