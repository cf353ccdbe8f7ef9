/* The seven copies of TensorRT-LLM's C++ cache manager over kvferry, and a program that checks
 * them. To use them, build the namespace's contents in place of the engine's own definitions, and
 * leave out the types that its headers already have.
 *
 *     c++ -std=c++17 trtllm_copies.cpp $(pkg-config --cflags --libs kvferry) && ./a.out kv.bin */
#include <kvferry.h>

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <new>
#include <numeric>
#include <vector>

namespace kv_cache_manager_v2
{

enum CUresult {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_OPERATING_SYSTEM = 304,
    CUDA_ERROR_UNKNOWN = 999
};
using CUstream = struct CUstream_st *;
using MemAddress = uintptr_t;

struct DiskAddress {
    int fd;
    ssize_t pos;
};

template <typename Dst, typename Src> struct Task {
    Dst dst;
    Src src;
};

template <typename Dst, typename Src> using Tasks = std::vector<Task<Dst, Src>>;

static void log_message(void *, kvf_log_level, const char *message)
{
    std::fprintf(stderr, "kvferry: %s\n", message);
}

/* It lasts as long as the process. If it cannot be made, every call fails. */
static kvf_context *context()
{
    static kvf_context *const shared = [] {
        kvf_context_desc desc{};
        desc.size = sizeof desc;
        desc.log = log_message;
        desc.log_level = KVF_LOG_WARNING;
        kvf_context *made = nullptr;
        if (kvf_context_create(&desc, &made) != KVF_OK) {
            log_message(nullptr, KVF_LOG_ERROR, kvf_last_error());
        }
        return made;
    }();
    return shared;
}

static CUresult result_of(kvf_status status)
{
    if (status == KVF_OK || status == KVF_PENDING) {
        return CUDA_SUCCESS;
    }
    log_message(nullptr, KVF_LOG_ERROR, kvf_last_error());
    return status == KVF_ERROR_IO          ? CUDA_ERROR_OPERATING_SYSTEM
           : status == KVF_ERROR_INVALID   ? CUDA_ERROR_INVALID_VALUE
           : status == KVF_ERROR_NO_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY
                                           : CUDA_ERROR_UNKNOWN;
}

class Side
{
  public:
    void add(MemAddress address)
    {
        starts.push_back(address);
    }

    void add(DiskAddress address)
    {
        starts.push_back(static_cast<uint64_t>(address.pos));
        fds.push_back(address.fd);
    }

    kvf_spans at(kvf_place place) const
    {
        return {sizeof(kvf_spans), place, starts.data(), fds.empty() ? nullptr : fds.data()};
    }

  private:
    std::vector<uint64_t> starts;
    std::vector<int32_t> fds;
};

/* Any pair of places works, so device and disk need no hop through the engine's staging ring. */
template <typename Dst, typename Src>
static CUresult copy(kvf_place to, kvf_place from, const Tasks<Dst, Src> &tasks, ssize_t bytes,
                     CUstream stream) noexcept
try {
    /* A copy that failed after its call returned is reported here, once. */
    if (CUresult earlier = result_of(kvf_context_synchronize(context(), 0))) {
        return earlier;
    }
    Side dst;
    Side src;
    for (const auto &task : tasks) {
        dst.add(task.dst);
        src.add(task.src);
    }
    const kvf_spans dst_spans = dst.at(to);
    const kvf_spans src_spans = src.at(from);
    const std::vector<uint64_t> sizes(tasks.size(), static_cast<uint64_t>(bytes));
    kvf_copy_options options{};
    options.size = sizeof options;
    options.stream = stream != nullptr ? stream : KVF_NULL_STREAM;
    return result_of(kvf_copy_spans(context(), &dst_spans, &src_spans, sizes.data(), sizes.size(),
                                    &options, nullptr));
} catch (const std::bad_alloc &) {
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* NOLINTBEGIN(performance-unnecessary-value-param): these are the engine's signatures */
CUresult copyDiskToDisk(Tasks<DiskAddress, DiskAddress> tasks, ssize_t bytes,
                        CUstream stream) noexcept
{
    return copy(KVF_FILE, KVF_FILE, tasks, bytes, stream);
}

CUresult copyDiskToHost(Tasks<MemAddress, DiskAddress> tasks, ssize_t bytes,
                        CUstream stream) noexcept
{
    return copy(KVF_HOST, KVF_FILE, tasks, bytes, stream);
}

CUresult copyHostToDisk(Tasks<DiskAddress, MemAddress> tasks, ssize_t bytes,
                        CUstream stream) noexcept
{
    return copy(KVF_FILE, KVF_HOST, tasks, bytes, stream);
}

CUresult copyHostToHost(Tasks<MemAddress, MemAddress> tasks, ssize_t bytes,
                        CUstream stream) noexcept
{
    return copy(KVF_HOST, KVF_HOST, tasks, bytes, stream);
}
/* NOLINTEND(performance-unnecessary-value-param) */

CUresult copyHostToDevice(const Tasks<MemAddress, MemAddress> &tasks, ssize_t bytes,
                          CUstream stream) noexcept
{
    return copy(KVF_DEVICE, KVF_HOST, tasks, bytes, stream);
}

CUresult copyDeviceToHost(const Tasks<MemAddress, MemAddress> &tasks, ssize_t bytes,
                          CUstream stream) noexcept
{
    return copy(KVF_HOST, KVF_DEVICE, tasks, bytes, stream);
}

CUresult copyDeviceToDevice(const Tasks<MemAddress, MemAddress> &tasks, ssize_t bytes,
                            CUstream stream) noexcept
{
    return copy(KVF_DEVICE, KVF_DEVICE, tasks, bytes, stream);
}

} // namespace kv_cache_manager_v2

using namespace kv_cache_manager_v2;

static constexpr ssize_t PAGE = 8448;

static void expect(bool holds, const char *what)
{
    if (!holds) {
        std::fprintf(stderr, "failed: %s\n", what);
        std::exit(EXIT_FAILURE);
    }
}

/* Two pages of device memory, or 0 where there is no device. */
static MemAddress allocate_on_device()
{
    kvf_plane plane{};
    plane.segment_bytes = PAGE;
    kvf_pool_desc desc{};
    desc.size = sizeof desc;
    desc.place = KVF_DEVICE;
    desc.items = 2;
    desc.planes = &plane;
    desc.plane_count = 1;
    kvf_pool pool = 0;
    kvf_status status = kvf_pool_create(context(), &desc, &pool);
    if (status == KVF_ERROR_UNAVAILABLE) {
        return 0;
    }
    kvf_pool_info info{};
    info.size = sizeof info;
    expect(status == KVF_OK && kvf_pool_query(context(), pool, &info) == KVF_OK, "device memory");
    return info.planes[0].base;
}

int main(int argc, char **argv)
{
    expect(argc == 2, "give the name of a new file");
    const int fd = open(argv[1], O_RDWR | O_CREAT | O_EXCL, 0600);
    expect(fd >= 0 && unlink(argv[1]) == 0, "creating the file");

    using Page = std::vector<uint16_t>;
    std::vector<Page> pages(4, Page(PAGE / sizeof(uint16_t)));
    std::iota(pages[0].begin(), pages[0].end(), 1);
    const auto host = [&](size_t page) { return reinterpret_cast<MemAddress>(pages[page].data()); };
    const DiskAddress disk[] = {{fd, 0}, {fd, PAGE}, {fd, 2 * PAGE}};

    /* Page 0 passes through every tier, in the order of stream 0, with no wait in between. */
    expect(!copyHostToHost({{host(1), host(0)}}, PAGE, nullptr), "host to host");
    expect(!copyHostToDisk({{disk[0], host(1)}}, PAGE, nullptr), "host to disk");
    expect(!copyDiskToDisk({{disk[1], disk[0]}}, PAGE, nullptr), "disk to disk");
    expect(!copyDiskToHost({{host(2), disk[1]}}, PAGE, nullptr), "disk to host");
    const MemAddress device = allocate_on_device();
    if (device != 0) {
        expect(!copyHostToDevice({{device, host(2)}}, PAGE, nullptr), "host to device");
        expect(!copyDeviceToDevice({{device + PAGE, device}}, PAGE, nullptr), "device to device");
        expect(!copyDeviceToHost({{host(3), device + PAGE}}, PAGE, nullptr), "device to host");
    }
    expect(kvf_context_synchronize(context(), KVF_FOREVER) == KVF_OK, "waiting");
    expect(pages[device != 0 ? 3 : 2] == pages[0], "the page came back");

    expect(copyHostToHost({{host(1), host(0)}}, -1, nullptr) == CUDA_ERROR_INVALID_VALUE,
           "a negative size is refused");
    expect(!copyDiskToHost({{host(1), disk[2]}}, PAGE, nullptr), "a read past the end starts");
    CUresult later = CUDA_SUCCESS;
    for (int call = 0; call < 10000 && later == CUDA_SUCCESS; call++) {
        usleep(1000);
        later = copyHostToHost({}, PAGE, nullptr);
    }
    expect(later == CUDA_ERROR_OPERATING_SYSTEM, "a later call reports that read");

    std::printf("%d calls moved the page, and two failures were reported\n", device != 0 ? 7 : 4);
    close(fd);
    return kvf_context_close(context()) == KVF_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
