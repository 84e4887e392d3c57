// Kernels of the ops that are neither elementwise, movements nor contractions.
#pragma once

#include "lowbit/kernels/kernel_registry.h"

namespace lowbit {

// All of the following.
void AddStructuredKernels(KernelRegistry& kernels);

void AddReductionKernels(KernelRegistry& kernels);
void AddResamplingKernels(KernelRegistry& kernels);  // Pooling and resizing.
void AddIndexingKernels(KernelRegistry& kernels);
void AddThresholdKernel(KernelRegistry& kernels);
void AddScanningKernels(KernelRegistry& kernels);
void AddRecurrentKernels(KernelRegistry& kernels);
void AddControlFlowKernels(KernelRegistry& kernels);

}  // namespace lowbit
