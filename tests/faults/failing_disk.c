/* Preloaded into Python, this makes the file system below $FAULTS_ROOT misbehave in the way that $FAULTS names.
 *
 * once, lasting: a write fails with ENOSPC, and with "lasting" all later ones too. A write is any call that changes
 *   the file system. Each folder in the root has its own count: in the nth that is written to, it is the nth write.
 *   The first failure in each is listed in $FAULTS_TRACE.
 * odd: flock gives errno 524, a folder cannot be renamed, and a file gives ESTALE unless it was the last tried.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((long (*)())dlsym(RTLD_NEXT, #name))

static const char *root, *mode;
static char folder[NAME_MAX + 1], last_read[PATH_MAX];
static int writes;
static int *folders; /* Shared with forks, since each trial of a sweep is one. */

static const char *path_of(int descriptor, char *path) {
    char link[64];
    sprintf(link, "/proc/self/fd/%d", descriptor);
    ssize_t size = readlink(link, path, PATH_MAX - 1);
    path[size < 0 ? 0 : size] = 0;
    return path;
}

__attribute__((constructor)) static void start(void) {
    char program[PATH_MAX] = "";
    folders = mmap(NULL, sizeof *folders, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (readlink("/proc/self/exe", program, PATH_MAX - 1) > 0 && strstr(strrchr(program, '/'), "python"))
        root = getenv("FAULTS_ROOT"), mode = getenv("FAULTS");
}

static int is_inside(const char *path) { return root && !strncmp(path, root, strlen(root)); }

static int is_odd(const char *path) { return is_inside(path) && !strcmp(mode, "odd"); }

static int fails(const char *call, const char *path) {
    if (!is_inside(path) || is_odd(path)) return 0;
    const char *name = path + strlen(root);
    size_t size = strcspn(name, "/");
    if (!size || *name == '.') return 0;
    if (size != strlen(folder) || strncmp(name, folder, size)) {
        sprintf(folder, "%.*s", (int)size, name);
        ++*folders, writes = 0;
    }
    if (++writes == *folders) {
        FILE *trace = fopen(getenv("FAULTS_TRACE"), "a");
        fprintf(trace, "%s %s %s\n", folder, call, name);
        fclose(trace);
    }
    errno = ENOSPC;
    return writes == *folders || (writes > *folders && !strcmp(mode, "lasting"));
}

#define WRITING(type, name, path, parameters, ...) \
    type name parameters { \
        char buffer[PATH_MAX] __attribute__((unused)); \
        return fails(#name, path) ? -1 : (type)REAL(name)(__VA_ARGS__); \
    }
#define FD path_of(fd, buffer)

WRITING(ssize_t, write, FD, (int fd, const void *data, size_t size), fd, data, size)
WRITING(ssize_t, pwrite, FD, (int fd, const void *data, size_t size, off_t at), fd, data, size, at)
WRITING(ssize_t, pwrite64, FD, (int fd, const void *data, size_t size, off64_t at), fd, data, size, at)
WRITING(ssize_t, sendfile64, FD, (int fd, int from, off64_t *at, size_t size), fd, from, at, size)
WRITING(int, ftruncate, FD, (int fd, off_t size), fd, size)
WRITING(int, ftruncate64, FD, (int fd, off64_t size), fd, size)
WRITING(int, fsync, FD, (int fd), fd)
WRITING(int, truncate64, path, (const char *path, off64_t size), path, size)
WRITING(int, mkdir, path, (const char *path, mode_t permissions), path, permissions)
WRITING(int, link, path, (const char *old, const char *path), old, path)
WRITING(int, unlink, path, (const char *path), path)
WRITING(int, rmdir, path, (const char *path), path)

int rename(const char *old, const char *path) {
    struct stat status;
    if (is_odd(path) && !lstat(old, &status) && S_ISDIR(status.st_mode)) return errno = EMFILE, -1;
    return fails("rename", path) ? -1 : (int)REAL(rename)(old, path);
}

int close(int fd) { /* NFS reports a failed write only here. The descriptor is closed all the same. */
    char buffer[PATH_MAX];
    int failed = (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY && fails("close", FD);
    int result = (int)REAL(close)(fd);
    return failed ? (errno = ENOSPC, -1) : result;
}

int flock(int fd, int operation) {
    char buffer[PATH_MAX];
    return is_odd(FD) ? (errno = 524, -1) : (int)REAL(flock)(fd, operation);
}

#define OPENING(name) \
    int name(const char *path, int flags, ...) { \
        va_list rest; \
        va_start(rest, flags); \
        int permissions = va_arg(rest, int); \
        va_end(rest); \
        struct stat status; \
        if ((flags & O_ACCMODE) != O_RDONLY) { \
            if (fails("open", path)) return -1; \
        } else if (is_odd(path) && !strstr(path, ".tmp") && !stat(path, &status) && S_ISREG(status.st_mode)) { \
            if (strcmp(path, last_read)) return strcpy(last_read, path), errno = ESTALE, -1; \
        } \
        return (int)REAL(name)(path, flags, permissions); \
    }

OPENING(open)
OPENING(open64)
