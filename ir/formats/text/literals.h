// Numbers, types and tensors in the text format. Each reader undoes its printer bit for bit.
#pragma once

#include <string>

#include "lowbit/ir/formats/text/scanner.h"
#include "lowbit/ir/tensor.h"

namespace lowbit::text {

std::string PrintReal(double value);
double ParseReal(Scanner& in);

bool ParseBool(Scanner& in);
ElementType ParseElement(Scanner& in);

std::string PrintType(const TensorType& type);
TensorType ParseType(Scanner& in);

std::string PrintTensor(const Tensor& tensor);
// `filled` counts as Scanner::filled will, so that a file stays within the limit on that.
std::string PrintTensor(const Tensor& tensor, int64_t& filled);
// If a glance shows that PrintTensor would write much base64, all that it writes before that.
std::optional<std::string> PrintBeforeBase64(const Tensor& tensor);
Tensor ParseTensor(Scanner& in);

}  // namespace lowbit::text
