/* A part of tiled.h: mappings. A pool is mapped once, however many channels lie in it. */

#define TILED_MAX_POOLS 128
#define TILED_HUGE_PAGE (2u << 20)
#define TILED_LOAD(word, order) __atomic_load_n(&(word), __ATOMIC_##order)
#define TILED_STORE(word, value, order) __atomic_store_n(&(word), value, __ATOMIC_##order)

typedef struct {
    int users; /* -1 while a thread fills or empties this entry */
    dev_t device;
    ino_t inode;
    void *range, *memory;
    size_t size; /* of the range */
} tiled_mapping;

/* It needs no lock, so a fork finds none held. */
static inline tiled_mapping *tiled_pools(void) {
    static tiled_mapping pools[TILED_MAX_POOLS];
    return pools;
}

static inline int tiled_swap_users(tiled_mapping *mapping, int before, int after) {
    return __atomic_compare_exchange_n(&mapping->users, &before, after, 0, __ATOMIC_ACQ_REL,
                                       __ATOMIC_RELAXED);
}

static inline void tiled_unmap(tiled_mapping *mapping) {
    int users;
    do users = TILED_LOAD(mapping->users, RELAXED);
    while (!tiled_swap_users(mapping, users, users > 1 ? users - 1 : -1));
    if (users > 1) return;
    if (mapping->range != MAP_FAILED) munmap(mapping->range, mapping->size);
    TILED_STORE(mapping->users, 0, RELEASE);
}

/* Into an entry that is ours. Returns NULL, with errno set, if it cannot. */
static inline tiled_mapping *tiled_map_into(tiled_mapping *mapping, int fd,
                                            const struct stat *facts, int is_writable) {
    int code;
    mapping->device = facts->st_dev;
    mapping->inode = facts->st_ino;
    /* Huge pages are mapped whole only at an address that is a multiple of their size. */
    mapping->size = (size_t)facts->st_size + TILED_HUGE_PAGE;
    mapping->memory = mapping->range =
        mmap(NULL, mapping->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping->range != MAP_FAILED)
        mapping->memory =
            mmap((char *)mapping->range + (0 - (uintptr_t)mapping->range) % TILED_HUGE_PAGE,
                 (size_t)facts->st_size, PROT_READ | (is_writable ? PROT_WRITE : 0),
                 MAP_SHARED | MAP_FIXED | (is_writable ? 0 : MAP_POPULATE), fd, 0);
    code = errno;
    if (mapping->memory == MAP_FAILED) mapping->inode = 0;
    TILED_STORE(mapping->users, 1, RELEASE);
    if (mapping->memory != MAP_FAILED) return mapping;
    tiled_unmap(mapping);
    errno = code;
    return NULL;
}

/* The mapping that this process has of it, else a new one; in `own` if the table is full. */
static inline tiled_mapping *tiled_map_pool(tiled_mapping *own, int fd, const struct stat *facts) {
    tiled_mapping *pools = tiled_pools(), *each;
    for (each = pools; each < pools + TILED_MAX_POOLS; each++) {
        int users;
        do users = TILED_LOAD(each->users, RELAXED);
        while (users > 0 && !tiled_swap_users(each, users, users + 1));
        if (users <= 0) continue;
        if (each->device == facts->st_dev && each->inode == facts->st_ino) return each;
        tiled_unmap(each);
    }
    for (each = pools; each < pools + TILED_MAX_POOLS; each++)
        if (tiled_swap_users(each, 0, -1)) return tiled_map_into(each, fd, facts, 0);
    return tiled_map_into(own, fd, facts, 0);
}
