// A program on the CUDA runtime, whose graphs have kernels and temporaries. It holds with and without
// `gpurt run`.
#include <cstdio>
#include <cstdlib>
#include <vector>

#define OK(call) \
  if (int status = (call)) std::fprintf(stderr, "line %d: status %d\n", __LINE__, status), std::exit(1)

constexpr int N = 1 << 20, BYTES = N * sizeof(int), STEPS = 8;

__global__ void add(int *to, const int *from, int amount) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  to[index] = from[index] + amount;
}

// Adds `STEPS * amount` to `data`, by way of a new temporary for each step.
static cudaGraphExec_t capture(int *data, int amount, cudaStream_t stream) {
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  int *last = data;
  for (int step = 0; step < STEPS; step++) {
    int *next;
    OK(cudaMallocAsync(&next, BYTES + step * 4096, stream));
    add<<<N / 256, 256, 0, stream>>>(next, last, amount);
    if (last != data) OK(cudaFreeAsync(last, stream));
    last = next;
  }
  add<<<N / 256, 256, 0, stream>>>(data, last, 0);
  OK(cudaFreeAsync(last, stream));
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  OK(cudaGraphDestroy(graph));
  return executable;
}

static void job() {
  cudaStream_t streams[2];
  cudaGraphExec_t graphs[2];
  int *data[2], *bystander;
  std::vector<int> host(N);
  for (int i = 0; i < N; i++) host[i] = i;
  for (int g = 0; g < 2; g++) {
    OK(cudaStreamCreate(&streams[g]));
    OK(cudaMallocAsync(&data[g], BYTES, streams[g]));
    OK(cudaMemcpyAsync(data[g], host.data(), BYTES, cudaMemcpyHostToDevice, streams[g]));
    graphs[g] = capture(data[g], g + 1, streams[g]);
  }
  // The graphs run side by side, and are destroyed while they do.
  for (int launch = 0; launch < 200; launch++) OK(cudaGraphLaunch(graphs[launch % 2], streams[launch % 2]));
  for (auto graph : graphs) OK(cudaGraphExecDestroy(graph));
  cudaStream_t other;
  OK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  for (int i = 0; i < 50; i++) {
    OK(cudaMallocAsync(&bystander, BYTES, other));
    OK(cudaMemsetAsync(bystander, 0xff, BYTES, other));
  }
  for (int g = 0; g < 2; g++) {
    OK(cudaMemcpy(host.data(), data[g], BYTES, cudaMemcpyDefault));
    for (int i = 0; i < N; i++) OK(host[i] != i + 100 * STEPS * (g + 1));
    OK(cudaFree(data[g]));
  }
  OK(cudaDeviceSynchronize());
}

int main() {
  job();
  OK(cudaDeviceReset());
  job();
}
