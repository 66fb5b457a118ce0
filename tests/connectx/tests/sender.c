// Sends through the real libibverbs and libmlx5, in ways right and wrong, from the interface "near".
// Prints the status of the last completion, and then the TCP payload that reached "far".
//
//   sender last-block | behind-inline | overrun | unprivileged
//   sender by-hand [OFFSET VALUE | unwritten | overfull | no-doorbell]

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <linux/capability.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), exit(1)))

enum { HEADERS = 54, MSS = 100, DEPTH = 16, WATCHED = 1, UNWATCHED = 2, LAST = 3 };

static struct ibv_pd *domain;
static struct ibv_cq *completions;
static struct ibv_qp *pair;
static struct mlx5dv_qp direct;
static struct ibv_mr *region;
static unsigned char frames[4][512];
static int far;

static struct ibv_qp *make_pair(void) {
    struct ibv_qp_init_attr_ex wish = {
        .send_cq = completions, .recv_cq = completions, .qp_type = IBV_QPT_RAW_PACKET,
        .cap = {.max_send_wr = DEPTH, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = 128},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_MAX_TSO_HEADER, .pd = domain, .max_tso_header = HEADERS,
    };
    return ibv_create_qp_ex(domain->context, &wish);
}

static void open_device(int entries) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && !devices[1]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context && (domain = ibv_alloc_pd(context)));
    CHECK(region = ibv_reg_mr(domain, frames, sizeof frames, 0));
    CHECK(completions = ibv_create_cq(context, entries, NULL, NULL, 0));
    CHECK(pair = make_pair());
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr change = {.qp_state = state, .port_num = 1};
        CHECK(!ibv_modify_qp(pair, &change, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)));
    }
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {pair, &direct}}, MLX5DV_OBJ_QP));
}

// An IPv4 TCP frame whose source port is `port`, with `len` bytes of `text` again and again.
static struct ibv_sge frame(int slot, int port, const char *text, int len) {
    unsigned char *bytes = frames[slot];
    const unsigned char headers[HEADERS] = {
        2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 8, 0,
        0x45, 0, (40 + len) >> 8, 40 + len, 0, 0, 0, 0, 64, 6, 0, 0, 198, 51, 100, 1, 198, 51, 100, 2,
        0, port, 0, 80, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 0x10,
    };
    memcpy(bytes, headers, HEADERS);
    for (int at = 0; at < len; at++) bytes[HEADERS + at] = text[at % strlen(text)];
    return (struct ibv_sge){(uintptr_t)bytes, HEADERS + len, region->lkey};
}

static struct ibv_send_wr request(struct ibv_sge *part, int flags) {
    return (struct ibv_send_wr){.sg_list = part, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_IP_CSUM | flags};
}

static struct ibv_send_wr tso_request(struct ibv_sge *part) {
    struct ibv_send_wr work = request(part, IBV_SEND_SIGNALED);
    work.opcode = IBV_WR_TSO;
    work.tso.hdr = (void *)(uintptr_t)part->addr, work.tso.hdr_sz = HEADERS, work.tso.mss = MSS;
    part->addr += HEADERS, part->length -= HEADERS;
    return work;
}

static void post(struct ibv_send_wr work) {
    struct ibv_send_wr *refused;
    CHECK(!ibv_post_send(pair, &work, &refused));
}

static enum ibv_wc_status complete(void) {
    struct ibv_wc completion;
    int found;
    while (!(found = ibv_poll_cq(completions, 1, &completion))) usleep(50);
    CHECK(found == 1);
    return completion.status;
}

// The model has done all that it was told by the time that it answers a command.
static void settle(void) {
    CHECK(!ibv_dealloc_pd(ibv_alloc_pd(domain->context)));
}

static void watch_far_end(void) {
    struct sockaddr_ll address = {.sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_IP), .sll_ifindex = if_nametoindex("far")};
    CHECK((far = socket(AF_PACKET, SOCK_RAW, 0)) >= 0 && !bind(far, (void *)&address, sizeof address));
}

// Prints the watched payload that came before a frame that a fresh pair sends last.
static void print_payload(void) {
    settle();
    open_device(DEPTH);
    struct ibv_sge last = frame(3, LAST, "", 0);
    post(request(&last, 0));
    unsigned char bytes[2048];
    while (CHECK(recv(far, bytes, sizeof bytes, 0) >= HEADERS), bytes[35] != LAST)
        for (int at = HEADERS; bytes[35] == WATCHED && at < 14 + (bytes[16] << 8 | bytes[17]); at++)
            putchar(bytes[at] >= ' ' && bytes[at] <= '~' ? bytes[at] : '.');
    putchar('\n');
}

static void last_block(void) {
    struct ibv_sge earlier = frame(0, UNWATCHED, "earlier ", 160), part = frame(1, WATCHED, "0123456789", 300);
    for (unsigned block = 0; block < direct.sq.wqe_cnt - 1; block++) {
        post(request(&earlier, IBV_SEND_SIGNALED));
        CHECK(complete() == IBV_WC_SUCCESS);
    }
    post(tso_request(&part));
}

static void behind_inline(void) {
    struct ibv_sge earlier = frame(0, UNWATCHED, "", 0), part = frame(1, WATCHED, "0123456789", 300);
    struct ibv_send_wr first = request(&earlier, IBV_SEND_INLINE), second = tso_request(&part);
    first.next = &second;
    post(first);
}

// A descriptor of four units: control, two for Ethernet with 18 bytes of the frame, and a pointer.
static void by_hand(const char *fault, const char *value) {
    struct ibv_sge part = frame(0, WATCHED, "by hand", 7);
    unsigned char *block = direct.sq.buf;
    mlx5dv_set_ctrl_seg((void *)block, 0, MLX5_OPCODE_SEND, 0, pair->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, 4, 0, 0);
    block[20] = MLX5_ETH_WQE_L3_CSUM | MLX5_ETH_WQE_L4_CSUM, block[29] = 18;
    memcpy(block + 30, frames[0], 18);
    mlx5dv_set_data_seg((void *)(block + 48), part.length - 18, part.lkey, part.addr + 18);
    uint64_t doorbell;
    memcpy(&doorbell, block, sizeof doorbell);
    if (value) block[atoi(fault)] = atoi(value);
    int blocks = !strcmp(fault, "unwritten") ? 2 : !strcmp(fault, "overfull") ? direct.sq.wqe_cnt + 1 : 1;
    __atomic_store_n(&direct.dbrec[MLX5_SND_DBR], htonl(blocks), __ATOMIC_SEQ_CST);
    if (strcmp(fault, "no-doorbell")) __atomic_store_n((uint64_t *)direct.bf.reg, doorbell, __ATOMIC_SEQ_CST);
}

static void overrun(void) {
    struct ibv_sge part = frame(0, UNWATCHED, "", 0);
    for (int sent = 0; sent < completions->cqe + 2; sent++) post(request(&part, IBV_SEND_SIGNALED));
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(domain->context, &event));
    puts(ibv_event_type_str(event.event_type));
}

static void *try_pair_and_rule(void *drop_privilege) {
    if (drop_privilege) {
        struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
        struct __user_cap_data_struct sets[2];
        CHECK(!syscall(SYS_capget, &header, sets));
        sets[0].effective &= ~(1 << CAP_NET_RAW);
        CHECK(!syscall(SYS_capset, &header, sets));
    }
    struct { struct ibv_flow_attr attributes; struct ibv_flow_spec_eth ethernet; } rule = {
        {.size = sizeof rule, .num_of_specs = 1, .port = 1},
        {.type = IBV_FLOW_SPEC_ETH, .size = sizeof rule.ethernet, .val.ether_type = htons(0x88b5), .mask.ether_type = 0xffff},
    };
    printf("pair %d, ", make_pair() ? 0 : errno);
    printf("rule %d\n", ibv_create_flow(pair, &rule.attributes) ? 0 : errno);
    return NULL;
}

int main(int count, char **words) {
    CHECK(count > 1);
    watch_far_end();
    open_device(strcmp(words[1], "overrun") ? DEPTH : 1);
    if (!strcmp(words[1], "overrun")) return overrun(), 0;
    if (!strcmp(words[1], "unprivileged")) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, try_pair_and_rule, "drop") && !pthread_join(thread, NULL));
        return try_pair_and_rule(NULL), 0;
    }
    if (!strcmp(words[1], "last-block")) last_block();
    if (!strcmp(words[1], "behind-inline")) behind_inline();
    if (!strcmp(words[1], "by-hand")) by_hand(count > 2 ? words[2] : "", count > 3 ? words[3] : NULL);
    settle();
    const char *status = "no completion";
    for (struct ibv_wc completion; ibv_poll_cq(completions, 1, &completion) == 1;) status = ibv_wc_status_str(completion.status);
    puts(status);
    print_payload();
}
