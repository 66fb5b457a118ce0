/* uring WAY serve|call HOST PORT: an echo server and its client. They make their sockets with libc,
 * where the library sees it. With no arguments, tells by its status whether io_uring is allowed.
 *
 * WAY is a list of words. With "files" the ring only reads a file, and libc moves the bytes.
 * Otherwise the ring moves them, from the second round on. The rest say how it is used. */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <liburing.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ROUNDS = 100, SIZE = 1000 };

static struct io_uring ring;
static const char *way;
static int zeroes;

static int uses(const char *word)
{
    return strstr(way, word) != NULL;
}

static long enter(void)
{
#ifdef INLINE
    register long flags __asm__("r10") = 0, mask __asm__("r8") = 0;
    long result = SYS_io_uring_enter;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"((long)ring.ring_fd), "S"(1L), "d"(0L), "r"(flags), "r"(mask)
                     : "rcx", "r11", "memory");
    return result;
#else
    return syscall(SYS_io_uring_enter, ring.ring_fd, 1, 0, 0, NULL, 0);
#endif
}

static int submit(void)
{
    if (!uses("by-hand"))
        return uses("wait") ? io_uring_submit_and_wait(&ring, 1) : io_uring_submit(&ring);
    unsigned slot = ring.sq.sqe_head++ & *ring.sq.kring_mask;
    if (ring.sq.array)
        ring.sq.array[slot] = slot;
    io_uring_smp_store_release(ring.sq.ktail, ring.sq.sqe_tail);
    return uses("sqpoll") ? 1 : enter();
}

/* Runs the request that has been prepared. */
static int complete(const char *what, struct io_uring_sqe *request)
{
    struct io_uring_cqe *completion;
    if (uses("registered")) {
        io_uring_unregister_files(&ring);
        int none = -1, update = uses("update");
        if (io_uring_register_files(&ring, update ? &none : &request->fd, 1) != 0 ||
            (update && io_uring_register_files_update(&ring, 0, &request->fd, 1) != 1))
            errx(1, "%s: cannot register", what);
        request->fd = 0;
        request->flags |= IOSQE_FIXED_FILE;
    }
    if (submit() < 0)
        errx(1, "%s: cannot submit", what);
    if (uses("sqpoll"))
        io_uring_submit(&ring); /* Wakes the kernel's thread, if it has gone to sleep. */
    if (io_uring_wait_cqe(&ring, &completion) != 0)
        errx(1, "%s: the ring failed", what);
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    if (result < 0)
        errx(1, "%s: %s", what, strerror(-result));
    return result;
}

static int receive(int connection, char *buffer)
{
    struct io_uring_sqe *request = io_uring_get_sqe(&ring);
    if (!uses("files")) {
        io_uring_prep_recv(request, connection, buffer, SIZE, MSG_WAITALL);
        return complete("recv", request);
    }
    io_uring_prep_read(request, zeroes, buffer, SIZE, 0);
    if (complete("read", request) != SIZE)
        errx(1, "a short read");
    return recv(connection, buffer, SIZE, MSG_WAITALL);
}

static void transmit(int connection, const char *buffer, int with_libc)
{
    if (with_libc || uses("files")) {
        if (write(connection, buffer, SIZE) != SIZE)
            err(1, "write");
        return;
    }
    struct io_uring_sqe *request = io_uring_get_sqe(&ring);
    io_uring_prep_send(request, connection, buffer, SIZE, MSG_WAITALL);
    complete("send", request);
}

static void serve(int listener)
{
    char message[SIZE];
    puts("listening");
    fflush(stdout);
    if (uses("paused"))
        getchar();
    for (;;) {
        int connection;
        if (uses("files")) {
            connection = accept(listener, NULL, NULL);
        } else {
            struct io_uring_sqe *request = io_uring_get_sqe(&ring);
            io_uring_prep_accept(request, listener, NULL, NULL, 0);
            connection = complete("accept", request);
        }
        while (receive(connection, message) == SIZE)
            transmit(connection, message, 0);
        close(connection);
    }
}

static void call(int fd)
{
    char message[SIZE], answer[SIZE];
    for (int round = 0; round < ROUNDS; round++) {
        memset(message, round + 1, SIZE);
        transmit(fd, message, round == 0);
        /* So that bytes wait unread when the ring first meets the socket. */
        if (round == 0)
            poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
        if (receive(fd, answer) != SIZE || memcmp(answer, message, SIZE) != 0)
            errx(1, "wrong bytes in round %d", round);
    }
}

int main(int count, char **arguments)
{
    if (count != 5)
        return io_uring_queue_init(4, &ring, 0) != 0;
    way = arguments[1];
    zeroes = open("/dev/zero", O_RDONLY);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(arguments[4]))};
    inet_pton(AF_INET, arguments[3], &address.sin_addr);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    int serving = strcmp(arguments[2], "serve") == 0;
    if (serving ? bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, 8)
                : connect(fd, (struct sockaddr *)&address, sizeof address))
        err(1, "%s", arguments[2]);

    /* Only now, so that the socket is older than the ring. */
    if (io_uring_queue_init(4, &ring, uses("sqpoll") ? IORING_SETUP_SQPOLL : 0) != 0)
        errx(1, "no io_uring");
    (serving ? serve : call)(fd);
    return 0;
}
