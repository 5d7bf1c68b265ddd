/* A STAND-IN for the GPU driver and NCCL, to test our own logic. It proves nothing about a real GPU.
 *
 * "Device" memory is host memory. Ranks meet through files in $STAND_IN_DIR. Work is queued, and moves on
 * only when an event is queried, so a missing peer leaves it pending as a real kernel would be. A file
 * named after a fault in that folder turns the fault on. Misuse that would crash the real thing aborts.
 */
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { char text[128]; } Id;
typedef struct { char text[64]; } Ipc;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;
typedef struct Comm {
    Id id; char *farewell; int rank, size, aborted, turn, sent[16], received[16], is_child; struct Comm *child;
} Comm;
enum Kind { REDUCE, SCATTER, BROADCAST, GATHER, SEND, RECEIVE };
typedef struct Op {
    enum Kind kind; const char *source; char *target; size_t count; int type, argument; Comm *comm;
    int turn, posted, done; long number; struct Op *next;
} Op;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Op *first, **last = &first;
static long issued;
static _Atomic int contexts, allocations, ids;
static size_t *newest;
static __thread void *current;
static __thread int depth;
static const size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

static const char *path(const char *format, ...) {
    static __thread char text[1024];
    int used = sprintf(text, "%s/", getenv("STAND_IN_DIR"));
    va_list arguments;
    va_start(arguments, format);
    vsprintf(text + used, format, arguments);
    va_end(arguments);
    return text;
}
static int exists(const char *name) { return access(name, F_OK) == 0; }
static int fault(const char *name) { return exists(path("%s", name)); }
static void put(const char *name, const void *data, size_t size) {
    char draft[1100];
    sprintf(draft, "%s.draft", name);
    FILE *file = fopen(draft, "w");
    if (!file) return;
    fwrite(data, 1, size, file);
    fclose(file);
    rename(draft, name);
}
static void get(const char *name, size_t offset, void *data, size_t size) {
    int fd = open(name, O_RDONLY);
    if (pread(fd, data, size, offset) != (ssize_t)size) abort();
    close(fd);
}

/* The collectives. */

#define FOLD(T) for (size_t i = 0; i < op->count; i++) { T *a = (T *)op->target + i, b = ((T *)part)[i]; \
    *a = op->argument == 2 ? (*a > b ? *a : b) : *a + b; }

static int advance(Op *op) {
    Comm *comm = op->comm;
    const char *id = comm->id.text;
    size_t size = op->count * WIDTHS[op->type];
    if (comm->aborted) return 1;
    if (op->kind == SEND)
        return put(path("%s.%d>%d.%d", id, comm->rank, op->argument, op->turn), op->source, size), 1;
    if (op->kind == RECEIVE) {
        const char *name = path("%s.%d>%d.%d", id, op->argument, comm->rank, op->turn);
        return exists(name) && (get(name, 0, op->target, size), 1);
    }
    if (!op->posted++)
        put(path("%s.%d.%d", id, comm->rank, op->turn), op->source, size * (op->kind == SCATTER ? comm->size : 1));
    for (int rank = 0; rank < comm->size; rank++)
        if (!exists(path("%s.%d.%d", id, rank, op->turn))) return 0;
    char *part = malloc(size);
    for (int rank = 0; rank < comm->size; rank++) {
        get(path("%s.%d.%d", id, rank, op->turn), op->kind == SCATTER ? size * comm->rank : 0, part, size);
        if (op->kind == GATHER) memcpy(op->target + size * rank, part, size);
        else if (op->kind == BROADCAST) { if (rank == op->argument) memcpy(op->target, part, size); }
        else if (rank == 0) memcpy(op->target, part, size);
        else if (op->type == 1) FOLD(uint8_t)
        else if (op->type == 4) FOLD(int64_t)
        else if (op->type == 7) FOLD(float)
        else abort();
    }
    free(part);
    return 1;
}

static int queue(Op wanted) {
    Comm *comm = wanted.comm;
    if (comm->aborted || !depth) abort();
    if (fault("refuse")) return 4;
    Op *op = malloc(sizeof(Op));
    pthread_mutex_lock(&lock);
    *op = wanted;
    op->turn = op->kind == SEND ? comm->sent[op->argument]++
        : op->kind == RECEIVE ? comm->received[op->argument]++ : comm->turn++;
    op->number = ++issued;
    *last = op, last = &op->next;
    pthread_mutex_unlock(&lock);
    return 0;
}

static Comm *join(Id id, int rank, int size) {
    Comm *comm = calloc(1, sizeof(Comm));
    comm->id = id, comm->rank = rank, comm->size = size;
    comm->farewell = strdup(path("%s.%d.aborted", id.text, rank)); /* It may be collected in a later test. */
    put(path("%s.%d.joined", id.text, rank), "", 0);
    return comm;
}

int ncclGetVersion(int *code) { *code = 22703; return 0; }
/* As in NCCL, an id holds the address of a listener that no call ends. Nobody connects to this one. */
int ncclGetUniqueId(Id *id) {
    memset(id, 0, sizeof(Id));
    sprintf(id->text, "%d-%d", getpid(), ids++);
    if (!fault("listens")) return 0;
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(fd, (void *)&address, size) || listen(fd, 1) || getsockname(fd, (void *)&address, &size)) return 2;
    memcpy(id->text + 64, &address, size);
    return 0;
}
const char *ncclGetErrorString(int code) { return "the stand-in's error"; }
const char *ncclGetLastError(Comm *comm) {
    static __thread char text[256];
    memset(text, 0, sizeof(text));
    int fd = open(path("system error"), O_RDONLY); /* This fault's file holds its text. */
    if (fd >= 0 && (read(fd, text, sizeof(text) - 1) < 0 || close(fd))) abort();
    return text;
}
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, Config *config) {
    if (config->magic != 0xcafebeef || config->blocking) return 4;
    *comm = join(id, rank, size);
    return 7;
}
int ncclCommShrink(Comm *comm, int *gone, int count, Comm **shrunk, Config *config, int flags) {
    Id id = comm->id;
    int rank = comm->rank;
    for (int i = 0; i < count; i++) rank -= gone[i] < comm->rank;
    strcat(id.text, "s");
    *shrunk = comm->child = join(id, rank, comm->size - count);
    comm->child->is_child = 1;
    return 7;
}
static int is_forming(Comm *comm) {
    for (int rank = 0; rank < comm->size; rank++)
        if (!exists(path("%s.%d.joined", comm->id.text, rank))) return 1;
    return 0;
}
/* As in NCCL, only the parent says how a shrink is going. */
int ncclCommGetAsyncError(Comm *comm, int *state) {
    if (comm->aborted) abort();
    if (comm->child) *state = fault("failed shrink") ? 6 : is_forming(comm->child) ? 7 : 0;
    else if ((!comm->is_child && is_forming(comm)) || (comm->turn && fault("slow launch"))) *state = 7;
    else *state = fault("remote error") ? 6 : fault("system error") ? 2 : 0;
    return 0;
}
int ncclCommAbort(Comm *comm) {
    pthread_mutex_lock(&lock);
    if (comm->aborted++) abort();
    pthread_mutex_unlock(&lock);
    put(comm->farewell, "on its device", current ? 13 : 0);
    return 0;
}
int ncclGroupStart(void) { if (depth++) abort(); return 0; }
int ncclGroupEnd(void) { depth--; return 7; }
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return queue((Op){REDUCE, from, to, count, type, op, comm});
}
int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
    return queue((Op){SCATTER, from, to, count, type, op, comm});
}
int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Comm *comm, void *stream) {
    return queue((Op){BROADCAST, from, to, count, type, root, comm});
}
int ncclAllGather(void *from, void *to, size_t count, int type, Comm *comm, void *stream) {
    return queue((Op){GATHER, from, to, count, type, 0, comm});
}
int ncclSend(void *from, size_t count, int type, int peer, Comm *comm, void *stream) {
    return queue((Op){SEND, from, NULL, count, type, peer, comm});
}
int ncclRecv(void *to, size_t count, int type, int peer, Comm *comm, void *stream) {
    return queue((Op){RECEIVE, NULL, to, count, type, peer, comm});
}

/* The driver. It has one device, of 1 GiB. */

#define IN_CONTEXT if (!current) return 201; if (fault("illegal address")) return 700

int hipGetLastError(void) { return 0; }
int cuInit(unsigned flags) {
    if (fault("crash")) abort();
    while (fault("hang")) usleep(10000);
    return fault("no device") ? 100 : 0;
}
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorName(int code, const char **text) { *text = "STAND_IN_ERROR"; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "the stand-in's error"; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *text, int size, int device) { strcpy(text, "stand-in"); return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int device) { strcpy(text, "0000:AB:00.0"); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &contexts; contexts++; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { if (!--contexts && allocations) abort(); return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuMemGetInfo_v2(size_t *left, size_t *total) {
    IN_CONTEXT;
    *total = 1 << 30;
    *left = (fault("leak") ? *total / 4 : *total) - allocations;
    return 0;
}
int cuMemAlloc_v2(size_t **address, size_t size) {
    IN_CONTEXT;
    if (size > 1 << 30) return 2;
    size_t *block = calloc(1, size + 16);
    *block = size, *address = newest = block + 2, allocations++;
    return 0;
}
int cuMemFree_v2(size_t *address) {
    if (address == newest) newest = NULL;
    free(address - 2), allocations--;
    return 0;
}
int cuMemGetAddressRange_v2(size_t **base, size_t *size, size_t *address) {
    if (newest && (size_t)((char *)address - (char *)newest) < newest[-2]) address = newest;
    *base = address, *size = address[-2];
    return 0;
}
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { IN_CONTEXT; memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { IN_CONTEXT; memcpy(to, from, size); return 0; }
int cuMemcpyDtoDAsync_v2(char *to, void *from, size_t size, void *stream) {
    IN_CONTEXT;
    memcpy(to, from, size);
    to[size / 2] ^= fault("flipped bit");
    return 0;
}
int cuStreamCreate(void **stream, unsigned flags) { IN_CONTEXT; *stream = malloc(1); return 0; }
int cuStreamDestroy_v2(void *stream) { free(stream); return 0; }
int cuEventCreate(long **event, unsigned flags) { IN_CONTEXT; *event = malloc(sizeof(long)); return 0; }
int cuEventDestroy_v2(long *event) { free(event); return 0; }
int cuEventRecord(long *event, void *stream) { *event = issued; return 0; }
int cuEventQuery(long *event) {
    IN_CONTEXT;
    int pending = fault("stuck");
    pthread_mutex_lock(&lock);
    for (Op *op = first; op; op = op->next)
        if (!op->done && !(op->done = advance(op))) pending |= op->number <= *event;
    while (first && first->done) first = first->next;
    if (!first) last = &first;
    pthread_mutex_unlock(&lock);
    return pending ? 600 : 0;
}
int cuIpcGetMemHandle(Ipc *handle, void *address) { memcpy(handle->text + 56, &address, 8); return 0; }
int cuIpcOpenMemHandle_v2(void **address, Ipc handle, unsigned flags) {
    memcpy(address, handle.text + 56, 8);
    return *address ? 0 : 1;
}
int cuIpcCloseMemHandle(void *address) { return 0; }
int cuMemGetHandleForAddressRange(int *fd, void *address, size_t size, int type, unsigned long long flags) {
    *fd = open(path("dmabuf"), O_RDWR | O_CREAT, 0600);
    return ftruncate(*fd, size << fault("shared block"));
}
