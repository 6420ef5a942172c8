/* The linker puts these in the place of mmap and munmap.
 *
 * ThreadSanitizer knows memory by its address, so the two ends of a link get one mapping of their segment.
 * AddressSanitizer does not watch mappings at all, so each lies between pages that cannot be touched.
 */
#include "harness.h"
#include <sys/mman.h>
#include <sys/stat.h>

#define GUARD (4 * 1024 * 1024)

void *__real_mmap(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mapping {
    char *address;
    ino_t file;
    int users;
} mappings[64];

void *__wrap_mmap(void *address, size_t size, int access, int flags, int fd, off_t offset) {
    struct stat file = {0};
    CHECK(!address && (fd < 0 || !fstat(fd, &file)));
    pthread_mutex_lock(&lock);
    struct mapping *found = NULL;
    for (struct mapping *each = mappings; each < mappings + COUNT(mappings); each++)
        if (each->users ? fd >= 0 && each->file == file.st_ino : !found) found = each;
    CHECK(found);
    if (!found->users++) {
        char *room = __real_mmap(NULL, size + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(room != MAP_FAILED);
        found->address = __real_mmap(room + GUARD, size, access, flags | MAP_FIXED, fd, offset);
        found->file = file.st_ino;
    }
    address = found->address;
    pthread_mutex_unlock(&lock);
    return address;
}

int __wrap_munmap(void *address, size_t size) {
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (!mappings[i].users || mappings[i].address != address) CHECK(++i < COUNT(mappings));
    int result = --mappings[i].users ? 0 : __real_munmap((char *)address - GUARD, size + 2 * GUARD);
    pthread_mutex_unlock(&lock);
    return result;
}
