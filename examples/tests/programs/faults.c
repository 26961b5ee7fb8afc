/* Preloaded into a program, this counts the calls that change files and spoils one of them.
 *
 * FAULT_AT is that call's number, from 1. With FAULT_KIND=kill the process dies instead of making
 * it, and with FAULT_KIND=fail it fails as on a full disk. Any other kind names a folder, which is
 * moved to "aside" just before the call, and replaced by a file. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_spoilt(const char *call) {
    static atomic_int calls;
    const char *at = getenv("FAULT_AT");
    if (at == NULL || ++calls != atoi(at)) {
        return 0;
    }
    fprintf(stderr, "injected a fault into %s\n", call);
    const char *kind = getenv("FAULT_KIND");
    if (strcmp(kind, "kill") == 0) {
        raise(SIGKILL);
    }
    if (strcmp(kind, "fail") == 0) {
        errno = ENOSPC;
        return 1;
    }
    /* In one step, since another thread of the program would make a missing folder anew. */
    if (mknod("aside", S_IFREG | 0644, 0) != 0 || renameat2(AT_FDCWD, kind, AT_FDCWD, "aside", RENAME_EXCHANGE) != 0) {
        abort();
    }
    return 0;
}

#define INTERCEPT(name, parameters, arguments) \
    int name parameters { return is_spoilt(#name) ? -1 : REAL(name) arguments; }

INTERCEPT(chmod, (const char *path, mode_t mode), (path, mode))
INTERCEPT(ftruncate64, (int file, off64_t len), (file, len))
INTERCEPT(linkat, (int a, const char *from, int b, const char *to, int flags), (a, from, b, to, flags))
INTERCEPT(mkdir, (const char *path, mode_t mode), (path, mode))
INTERCEPT(rename, (const char *from, const char *to), (from, to))
INTERCEPT(unlink, (const char *path), (path))
INTERCEPT(unlinkat, (int folder, const char *path, int flags), (folder, path, flags))

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    int writes = (flags & O_ACCMODE) != O_RDONLY;
    return writes && is_spoilt("open") ? -1 : REAL(open64)(path, flags, mode);
}

ssize_t write(int file, const void *bytes, size_t len) {
    return file > STDERR_FILENO && is_spoilt("write") ? -1 : REAL(write)(file, bytes, len);
}

/* The machine stays up, so nothing needs to reach the disk, which would take most of the time. */
int fsync(int file) {
    return is_spoilt("fsync") ? -1 : 0;
}
