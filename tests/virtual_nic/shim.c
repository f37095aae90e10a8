/* Stands in for /dev/infiniband/uverbs*, and knows nothing of the commands that it carries.
 *
 * The program gets a descriptor of /dev/null. Its ioctl has the driver's own methods, and the one that
 * carries a write command, which libibverbs uses for the rest. With VIRTUAL_NIC_NO_IOCTL it has
 * none, and libibverbs falls back to write(). Each command becomes a message to the model. One that
 * shares no memory and returns no descriptor costs one write and one read, which any sandbox allows.
 *
 * Memory given to the card stays shared afterwards, so a program must not fork and go on in both
 * processes.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define NODE_PREFIX "/dev/infiniband/uverbs"
#define NEXT(name) ({ static void *found; (__typeof__(&name))(found ?: (found = dlsym(RTLD_NEXT, #name))); })

enum { MAX_CONTEXTS = 32, MAX_MESSAGE = 40000 };
enum { MMAP_DOORBELLS = 0, MMAP_CORE_CLOCK = 5 }; /* enum mlx5_ib_mmap_cmd */
enum { DONE, DONE_WITH_DESCRIPTOR, SHARE, LEND }; /* as in connection.py */
enum { NATIVE = 0x7FFF }; /* as in uverbs.py */

struct reply { uint32_t kind, error; uint64_t address, length; char data[1024]; };
struct piece { uint64_t address, length, offset; };

static struct context { int in_use, fd, model, doorbells, clock, process; } contexts[MAX_CONTEXTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct context *context_of(int fd)
{
    for (struct context *context = contexts; context < contexts + MAX_CONTEXTS; context++)
        if (context->in_use && context->fd == fd)
            return context;
    return NULL;
}

static int is_node(const char *path)
{
    return !strncmp(path, NODE_PREFIX, strlen(NODE_PREFIX)) && getenv("VIRTUAL_NIC");
}

static int receive_descriptor(int model)
{
    char byte, control[CMSG_SPACE(sizeof(int))];
    struct iovec data = {&byte, 1};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = control,
                             .msg_controllen = sizeof control};
    ssize_t length = TEMP_FAILURE_RETRY(recvmsg(model, &message, MSG_CMSG_CLOEXEC));
    int fd = -1;
    if (length > 0 && CMSG_FIRSTHDR(&message))
        memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

static void send_piece(int model, struct piece piece, int fd)
{
    char control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec data = {&piece, sizeof piece};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        *header = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &fd, sizeof fd);
    }
    TEMP_FAILURE_RETRY(sendmsg(model, &message, MSG_NOSIGNAL));
}

/* Moves private pages into a sparse file, at the offset that is their address. */
static int make_shared(struct piece *piece)
{
    static int file = -1;
    void *start = (void *)piece->address;
    if (file < 0)
        file = memfd_create("virtual-nic", MFD_CLOEXEC);
    piece->offset = piece->address;
    if (pwrite(file, start, piece->length, piece->offset) != (ssize_t)piece->length ||
        mmap(start, piece->length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
             piece->offset) == MAP_FAILED)
        return -1;
    return dup(file);
}

/* The file behind a shared mapping: one that is still open, else by name, else through /proc. */
static int mapped_file(dev_t device, ino_t inode, const char *name, uint64_t start, uint64_t end)
{
    int found = -1;
    char path[64];
    DIR *folder = opendir("/proc/self/fd");
    for (struct dirent *entry; folder && found < 0 && (entry = readdir(folder));) {
        struct stat status;
        int fd = atoi(entry->d_name);
        if (!fstat(fd, &status) && status.st_dev == device && status.st_ino == inode &&
            (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR)
            found = dup(fd);
    }
    if (folder)
        closedir(folder);
    if (found < 0)
        found = open(name, O_RDWR | O_CLOEXEC);
    snprintf(path, sizeof path, "/proc/self/map_files/%lx-%lx", start, end);
    return found < 0 ? open(path, O_RDWR | O_CLOEXEC) : found;
}

/* A file for the first mapping in the piece, which is cut to that mapping's end. */
static int file_for(struct piece *piece)
{
    char line[4400], access[5];
    uint64_t start = 0, end = 0, offset, inode;
    unsigned major, minor;
    int name = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return -1;
    while (end <= piece->address && fgets(line, sizeof line, maps))
        sscanf(line, "%lx-%lx %4s %lx %x:%x %lu %n", &start, &end, access, &offset, &major, &minor,
               &inode, &name);
    fclose(maps);
    if (piece->address < start || piece->address >= end || access[1] != 'w')
        return -1;
    if (piece->length > end - piece->address)
        piece->length = end - piece->address;
    if (access[3] == 'p')
        return make_shared(piece);
    piece->offset = offset + piece->address - start;
    line[strcspn(line, "\n")] = 0;
    return mapped_file(makedev(major, minor), inode, line + name, start, end);
}

static void share(int model, uint64_t address, uint64_t length)
{
    struct piece piece = {address, length, 0};
    int fd = file_for(&piece);
    send_piece(model, piece, fd);
    if (fd >= 0)
        NEXT(close)(fd);
}

/* The model checks the calling thread's capabilities. Its clock's id holds its own, which spares
 * a system call. */
static uint64_t thread_id(void)
{
    clockid_t clock;
    pthread_getcpuclockid(pthread_self(), &clock);
    return ~(clock >> 3);
}

static int run_command(int model, const void *command, size_t length, int by_ioctl)
{
    static struct { uint32_t thread, by_ioctl; char command[MAX_MESSAGE]; } request;
    struct reply reply;
    if (length > sizeof request.command)
        return EINVAL;
    request.thread = thread_id();
    request.by_ioctl = by_ioctl;
    memcpy(request.command, command, length);
    if (TEMP_FAILURE_RETRY(NEXT(write)(model, &request, 2 * sizeof(uint32_t) + length)) < 0)
        return EIO;
    while (TEMP_FAILURE_RETRY(read(model, &reply, sizeof reply)) > 0) {
        if (reply.kind == SHARE) {
            share(model, reply.address, reply.length);
            continue;
        }
        if (reply.kind == LEND) { /* `address` is a descriptor */
            int lent = fcntl(reply.address, F_GETFD) < 0 ? -1 : (int)reply.address;
            send_piece(model, (struct piece){0}, lent);
            continue;
        }
        if (reply.kind == DONE_WITH_DESCRIPTOR) {
            int fd = receive_descriptor(model);
            memcpy(reply.data, &fd, sizeof fd);
        }
        memcpy((void *)reply.address, reply.data, reply.length);
        return reply.error;
    }
    return EIO;
}

ssize_t write(int fd, const void *data, size_t length)
{
    struct context *context = context_of(fd);
    if (!context)
        return NEXT(write)(fd, data, length);
    pthread_mutex_lock(&lock);
    int error = run_command(context->model, data, length, 0);
    pthread_mutex_unlock(&lock);
    return error ? (errno = error, -1) : (ssize_t)length;
}

static struct ib_uverbs_attr attribute(const struct ib_uverbs_ioctl_hdr *call, int id)
{
    for (int index = 0; index < call->num_attrs; index++)
        if (call->attrs[index].attr_id == id)
            return call->attrs[index];
    return (struct ib_uverbs_attr){0};
}

static char *append(char *end, struct ib_uverbs_attr in)
{
    return mempcpy(end, in.len <= sizeof in.data ? (void *)&in.data : (void *)in.data, in.len);
}

/* Puts the command together as write() has it. libibverbs keeps a response's parts in a row. */
static int invoke_write(int model, const struct ib_uverbs_ioctl_hdr *call)
{
    static char command[MAX_MESSAGE + 64];
    struct ib_uverbs_attr in = attribute(call, UVERBS_ATTR_CORE_IN), out = attribute(call, UVERBS_ATTR_CORE_OUT);
    struct ib_uverbs_attr own_in = attribute(call, UVERBS_ATTR_UHW_IN), own_out = attribute(call, UVERBS_ATTR_UHW_OUT);
    struct ib_uverbs_cmd_hdr head = {attribute(call, UVERBS_ATTR_WRITE_CMD).data, in.len / 8, out.len / 8};
    struct ib_uverbs_ex_cmd_hdr more = {out.data ?: own_out.data, own_in.len / 8, own_out.len / 8};
    int is_extended = head.command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
    if (head.command == IB_USER_VERBS_CMD_QUERY_DEVICE && !in.len)
        return ENOSPC; /* how libibverbs learns that this method exists */
    if (in.len + own_in.len > MAX_MESSAGE)
        return EINVAL;
    if (!is_extended)
        head.out_words = (out.len + own_out.len) / 4;
    char *body = mempcpy(command, &head, sizeof head);
    if (is_extended)
        body = mempcpy(body, &more, sizeof more);
    char *end = append(append(body, in), own_in);
    if (!is_extended && head.out_words)
        memcpy(body, &more.response, sizeof more.response);
    return run_command(model, command, end - command, 1);
}

/* Each attribute goes as its number, its length, its word's address, that word, and its bytes. */
static int invoke_method(int model, struct ib_uverbs_ioctl_hdr *call)
{
    static char command[MAX_MESSAGE];
    struct ib_uverbs_cmd_hdr head = {NATIVE, call->object_id, call->method_id};
    char *end = mempcpy(command, &head, sizeof head);
    for (struct ib_uverbs_attr *each = call->attrs; each < call->attrs + call->num_attrs; each++) {
        struct { uint32_t number, length; uint64_t place, word; } about = {
            each->attr_id, each->len, (uint64_t)&each->data, each->data};
        if (end + sizeof about + each->len > command + sizeof command)
            return EINVAL;
        end = append(mempcpy(end, &about, sizeof about), *each);
    }
    return run_command(model, command, end - command, 1);
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    struct ib_uverbs_ioctl_hdr *call = va_arg(rest, void *);
    va_end(rest);
    struct context *context = context_of(fd);
    int result = syscall(SYS_ioctl, fd, request, call); /* so that a sandbox has its say */
    if (!context || request != RDMA_VERBS_IOCTL || errno != ENOTTY || getenv("VIRTUAL_NIC_NO_IOCTL"))
        return result;
    int is_write = call->object_id == UVERBS_OBJECT_DEVICE && call->method_id == UVERBS_METHOD_INVOKE_WRITE;
    if (!is_write && !(call->method_id & UVERBS_ID_NS_MASK))
        return errno = EPROTONOSUPPORT, -1;
    pthread_mutex_lock(&lock);
    int error = is_write ? invoke_write(context->model, call) : invoke_method(context->model, call);
    pthread_mutex_unlock(&lock);
    return error ? (errno = error, -1) : 0;
}

static int open_node(void)
{
    struct sockaddr_un address = {AF_UNIX};
    struct context made = {.model = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/uverbs", getenv("VIRTUAL_NIC"));
    if (connect(made.model, (struct sockaddr *)&address, sizeof address) ||
        (made.doorbells = receive_descriptor(made.model)) < 0) {
        close(made.model);
        return errno = ENXIO, -1;
    }
    made.process = getpid();
    made.clock = receive_descriptor(made.model);
    made.fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    pthread_mutex_lock(&lock);
    struct context *slot = contexts;
    while (slot->in_use)
        if (++slot == contexts + MAX_CONTEXTS)
            abort();
    *slot = made;
    __atomic_store_n(&slot->in_use, 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
    return made.fd;
}

int close(int fd)
{
    struct context *context = context_of(fd);
    if (context && context->process == getpid()) { /* a child of vfork shares our memory */
        struct context closed = *context;
        context->in_use = 0;
        NEXT(close)(closed.model);
        NEXT(close)(closed.doorbells);
        NEXT(close)(closed.clock);
    }
    return NEXT(close)(fd);
}

/* A plain system call: an allocator may map memory before dlsym can work. */
void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    struct context *context = context_of(fd);
    if (context) {
        long command = offset / getpagesize() >> 8;
        if (command != MMAP_DOORBELLS && command != MMAP_CORE_CLOCK)
            return errno = EINVAL, MAP_FAILED;
        fd = command == MMAP_DOORBELLS ? context->doorbells : context->clock;
        offset = command == MMAP_DOORBELLS ? offset : 0;
    }
    return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return is_node(path) ? open_node() : NEXT(open)(path, flags, mode);
}

int stat(const char *path, struct stat *status)
{
    return fstatat(AT_FDCWD, is_node(path) ? "/dev/null" : path, status, 0);
}

/* What stat() compiles to against a C library before 2.33. */
int __xstat(int version, const char *path, struct stat *status)
{
    (void)version;
    return stat(path, status);
}

/* With RDMA netlink, libibverbs would list the host's cards and ignore SYSFS_PATH. */
int socket(int family, int type, int protocol)
{
    if (family == AF_NETLINK && protocol == NETLINK_RDMA)
        return errno = EPROTONOSUPPORT, -1;
    return NEXT(socket)(family, type, protocol);
}

__typeof__(mmap64) mmap64 __attribute__((alias("mmap")));
__typeof__(open64) open64 __attribute__((alias("open")));
