/* Preloaded, it makes every call that asks about a file wait, as a network file system does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

int delay_microseconds; /* set once the imports are done */

#define DELAYED(name)                                                      \
    long name(long a, long b, long c) {                                    \
        long (*real)(long, long, long) = dlsym(RTLD_NEXT, #name);          \
        if (delay_microseconds) usleep(delay_microseconds);                \
        return real(a, b, c);                                              \
    }

/* Python's headers ask for large files, so Python and the extension call these names. */
DELAYED(open64)
DELAYED(stat64)
DELAYED(lstat64)
DELAYED(fstat64)
DELAYED(opendir)

/* A Python that was built for a C library before 2.33, as conda's is, calls these instead. */
DELAYED(__xstat64)
DELAYED(__lxstat64)
DELAYED(__fxstat64)
