// Preloaded into a daemon, this makes its disk, its clock or its name server fail on command.
// faults.py writes the commands into a file that both map, so they take effect at once.

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

// The C library's headers give the parameters reserved names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

enum DiskFault { kNone, kHung, kSyncHangs, kReadOnly, kFull };

struct Commands {
  int64_t clock_step_seconds;
  int32_t disk_fault;
  int32_t name_server_hangs;
  // The disk fault concerns the paths that start with this.
  char directory[2048];
};

static const struct Commands kCalm;
static const volatile struct Commands* commands = &kCalm;

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

__attribute__((constructor)) static void MapCommands(void) {
  const char* path = getenv("FAULT_COMMANDS");  // NOLINT(concurrency-mt-unsafe)
  if (path == NULL) return;
  const int fd = REAL(open)(path, O_RDONLY | O_CLOEXEC);
  commands = mmap(NULL, sizeof *commands, PROT_READ, MAP_SHARED, fd, 0);
  close(fd);
}

static int FaultOn(const char* path) {
  const char* directory = (const char*)commands->directory;
  return strncmp(path, directory, strlen(directory)) == 0 ? commands->disk_fault : kNone;
}

enum Access { kLooks, kRemoves, kGrows, kSyncs };

// Waits while the disk hangs. Returns whether the call fails, and then sets errno.
static int Fails(const char* path, enum Access access) {
  int fault = kNone;
  while ((fault = FaultOn(path)) == kHung || (fault == kSyncHangs && access == kSyncs))
    usleep(5000);
  if (fault == kReadOnly && access != kLooks) return errno = EROFS;
  if (fault == kFull && access == kGrows) return errno = ENOSPC;
  return 0;
}

static int FailsOn(int fd, enum Access access) {
  if (commands->disk_fault == kNone) return 0;
  char link[32];
  char path[4096] = {0};
  (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof path - 1) > 0 && Fails(path, access);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return Fails(path, (flags & O_CREAT) != 0 ? kRemoves : kLooks) ? -1
                                                                 : REAL(open)(path, flags, mode);
}

FILE* fopen(const char* path, const char* mode) {
  return Fails(path, kLooks) ? NULL : REAL(fopen)(path, mode);
}

FILE* fopen64(const char* path, const char* mode) {
  return Fails(path, kLooks) ? NULL : REAL(fopen64)(path, mode);
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  return FailsOn(fd, kGrows) ? -1 : REAL(pwrite)(fd, bytes, size, offset);
}

ssize_t pread(int fd, void* bytes, size_t size, off_t offset) {
  return FailsOn(fd, kLooks) ? -1 : REAL(pread)(fd, bytes, size, offset);
}

int fsync(int fd) { return FailsOn(fd, kSyncs) ? -1 : REAL(fsync)(fd); }
int access(const char* path, int mode) {
  return Fails(path, kLooks) ? -1 : REAL(access)(path, mode);
}
int mkdir(const char* path, mode_t mode) {
  return Fails(path, kGrows) ? -1 : REAL(mkdir)(path, mode);
}
int remove(const char* path) { return Fails(path, kRemoves) ? -1 : REAL(remove)(path); }
int rename(const char* from, const char* to) {
  return Fails(to, kRemoves) ? -1 : REAL(rename)(from, to);
}

int statvfs(const char* path, struct statvfs* space) {
  if (Fails(path, kLooks) || REAL(statvfs)(path, space) != 0) return -1;
  if (FaultOn(path) == kFull) space->f_bavail = space->f_bfree = 0;
  return 0;
}

int clock_gettime(clockid_t clock, struct timespec* time) {
  static __typeof__(&clock_gettime) real;
  if (real == NULL) real = REAL(clock_gettime);
  const int result = real(clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec += commands->clock_step_seconds;
  return result;
}

// A name such as 127.0.0.2_127.0.0.1.test has the addresses that it lists.
int getaddrinfo(const char* host, const char* port, const struct addrinfo* hints,
                struct addrinfo** list) {
  const char* suffix = host == NULL ? NULL : strstr(host, ".test");
  if (suffix == NULL || (hints != NULL && (hints->ai_flags & AI_NUMERICHOST) != 0))
    return REAL(getaddrinfo)(host, port, hints, list);
  while (commands->name_server_hangs) usleep(5000);
  for (const char* start = host; start < suffix;) {
    const char* mark = strchr(start, '_');
    const char* end = mark == NULL ? suffix : mark;
    char address[64];
    (void)snprintf(address, sizeof address, "%.*s", (int)(end - start), start);
    const int error = REAL(getaddrinfo)(address, port, hints, list);
    if (error != 0) return error;
    while (*list != NULL) list = &(*list)->ai_next;
    start = end + 1;
  }
  return 0;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
