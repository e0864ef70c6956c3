#include <cuda_runtime.h>

#include "sparse/cuda/bfloat16.cu"
#include "sparse/cuda/conversion.cu"
#include "sparse/cuda/float16.cu"
#include "sparse/cuda/float32.cu"
#include "sparse/cuda/float8.cu"
#include "sparse/cuda/int8.cu"
#include "sparse/cuda/quantize.cu"
