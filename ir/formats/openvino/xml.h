// XML as text, for the parts of an IR that are kept without being understood.
#pragma once

#include <pugixml.hpp>
#include <string>

#include "lowbit/ir/graph.h"

namespace lowbit::openvino {

// Fails if elements nest far deeper than those of any IR, whose bodies may nest kMaxNesting deep.
// `xml` lies `depth` below <net>.
absl::Status CheckDepth(pugi::xml_node xml, int depth = 0);

std::string PrintXml(pugi::xml_node xml);
// Appends `xml` in lines that are indented for an element this deep.
void PrintIndented(pugi::xml_node xml, int depth, std::string& text);

// Bytes that XML cannot hold become octal escapes, here and in AppendXml.
void SetAttribute(pugi::xml_node element, const char* name, absl::string_view value);

// Appends XML that was kept as text. Fails if it is malformed.
absl::Status AppendXml(pugi::xml_node parent, absl::string_view text);

// Appends the XML under `key` to the <rt_info> of `owner`, which is made if needed.
absl::Status AppendInfo(pugi::xml_node owner, const Metadata& metadata, absl::string_view key);

}  // namespace lowbit::openvino
