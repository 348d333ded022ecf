// A stand-in for libcuda and libnccl that sums host memory over the ranks of one host.
//
// It refuses calls that would be wrong on a GPU, and as there, a sum is only queued until its stream is waited
// for. STAND_IN_FAULT is "fail" to refuse to join, "hang" never to answer, or "wrong" to give a wrong sum.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ORDINAL = 3, SLOT = 1 << 20, RANKS = 8, INVALID = 5 };
typedef struct { char unused[64], path[64]; } Id; // the zeros come first, so an id cut like a string is lost
typedef struct { _Atomic long arrived; char slots[RANKS][SLOT]; } Shared;
typedef struct { Shared *shared; long expected; int rank, size; } Comm;

static char context, stream;
static __thread void *current;
static int idle; // whether TensorFlow's work has been waited for since the last sum
static struct { const char *in; char *out; size_t bytes; int wide; Comm *comm; } queued;

static int fault(const char *name) { return getenv("STAND_IN_FAULT") && !strcmp(getenv("STAND_IN_FAULT"), name); }

static void meet(Comm *comm) {
  comm->expected += comm->size;
  comm->shared->arrived++;
  for (long waits = 1; comm->shared->arrived < comm->expected; waits++) usleep(waits < 100 ? 100 : 20000);
}

int cuPointerGetAttribute(int *out, int attribute, void *pointer) { *out = ORDINAL; return attribute != 9 || !pointer; }
int cuDeviceGet(int *device, int ordinal) { *device = 100 + ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = &context; return device != 100 + ORDINAL; }
int cuCtxSetCurrent(void *given) { current = given; return 0; }
int cuStreamCreate(void **out, unsigned flags) { *out = &stream; return current != &context; }
int cuCtxSynchronize(void) { idle = 1; return current != &context; }

int cuStreamSynchronize(void *given) {
  Comm *comm = queued.comm;
  if (given != &stream || !comm) return 1;
  for (size_t done = 0; done < queued.bytes; done += SLOT) {
    size_t bytes = queued.bytes - done < SLOT ? queued.bytes - done : SLOT;
    char *out = queued.out + done;
    memcpy(comm->shared->slots[comm->rank], queued.in + done, bytes);
    meet(comm);
    memset(out, 0, bytes);
    for (int rank = 0; rank < comm->size; rank++)
      for (size_t at = 0; at < bytes; at += queued.wide ? 8 : 4) {
        char *term = comm->shared->slots[rank] + at;
        if (queued.wide) *(double *)(out + at) += *(double *)term;
        else *(float *)(out + at) += *(float *)term;
      }
    meet(comm);
  }
  if (fault("wrong")) *(float *)(queued.out + queued.bytes - 4) += 1;
  queued.comm = 0;
  return 0;
}

const char *ncclGetErrorString(int code) { return "invalid usage"; }
int ncclCommAbort(Comm *comm) { return 0; }

int ncclGetUniqueId(Id *id) {
  memset(id, 0, sizeof *id);
  int file = memfd_create("nccl", 0);
  snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Shared)) ? INVALID : 0;
}

int ncclCommInitRank(Comm **out, int size, Id id, int rank) {
  while (fault("hang")) usleep(100000);
  int file = open(id.path, O_RDWR);
  if (fault("fail") || file < 0 || current != &context || rank >= size || size > RANKS) return INVALID;
  *out = malloc(sizeof(Comm));
  **out = (Comm){mmap(0, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), 0, rank, size};
  meet(*out);
  return 0;
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, Comm *comm, void *given) {
  if (current != &context || given != &stream || !idle || in == out || op != 0 || (type != 7 && type != 8))
    return INVALID;
  queued = (typeof(queued)){in, out, count * (type == 8 ? 8 : 4), type == 8, comm};
  idle = 0;
  return 0;
}
