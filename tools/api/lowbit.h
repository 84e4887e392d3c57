// The header to include: loading, lowering, verifying, saving and reporting.
//
//   const auto lowering = lowbit::LowerFile("model.onnx", "int.onnx");
//   if (lowering.ok()) std::cout << lowbit::Summary(*lowering);
#pragma once

#include "lowbit/ir/formats/formats.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/tools/api/compare.h"
#include "lowbit/tools/api/data_sets.h"
#include "lowbit/tools/api/dialects.h"
#include "lowbit/tools/api/lowering.h"
#include "lowbit/tools/api/reports.h"
#include "lowbit/tools/api/tensor_files.h"
#include "lowbit/tools/api/test_vectors.h"
