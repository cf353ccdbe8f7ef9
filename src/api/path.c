/* What the file system at a path supports. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "context/device.h"
#include "core/descriptor.h"

#define PROBE_BYTES (64 * KVF_KIB)

static void name_file_system(const struct statfs *system, kvf_path_info *info)
{
    static const struct {
        uint32_t magic;
        const char *name;
    } known[] = {{0xef53, "ext4"},      {0x58465342, "xfs"},   {0x9123683e, "btrfs"},
                 {0x01021994, "tmpfs"}, {0x858458f6, "ramfs"}, {0x794c7630, "overlay"},
                 {0x6969, "nfs"},       {0x2fc12fc1, "zfs"},   {0x0bd00bd0, "lustre"},
                 {0x65735546, "fuse"},  {0x01021997, "9p"},    {0x00c36400, "ceph"},
                 {0x47504653, "gpfs"},  {0xf2f52010, "f2fs"}};
    snprintf(info->file_system, sizeof info->file_system, "type %#x", (uint32_t)system->f_type);
    for (size_t i = 0; i < KVF_LENGTH(known); i++) {
        if (known[i].magic == (uint32_t)system->f_type) {
            snprintf(info->file_system, sizeof info->file_system, "%s", known[i].name);
        }
    }
}

static bool cufile_accepts(kvf_context *context, kvf_file *file)
{
    kvf_device *device = NULL;
    void *previous = NULL;
    if (kvf_device_enter(context, KVF_CURRENT_DEVICE, &device, &previous) != KVF_OK) {
        return false;
    }
    kvf_cufile *cufile = &context->io.cufile;
    bool accepted =
        kvf_cufile_register(cufile, file->fd, &file->cufile_handle, &file->cufile_refusal);
    if (accepted) {
        cufile->cuFileHandleDeregister(file->cufile_handle);
    }
    kvf_device_leave(device, previous);
    return accepted;
}

static void probe(kvf_context *context, int fd, uint32_t flags, kvf_path_info *info)
{
    kvf_file file;
    kvf_file_inspect(&file, fd, true);
    file.fd = fd;
    struct statfs system = {0};
    fstatfs(fd, &system);
    name_file_system(&system, info);
    info->free_bytes = (uint64_t)system.f_bavail * (uint64_t)system.f_bsize;
    info->preallocates = fallocate(fd, 0, 0, PROBE_BYTES) == 0;
    bool direct =
        ftruncate(fd, PROBE_BYTES) == 0 && !kvf_file_is_in_memory(fd) && kvf_file_try_direct(&file);
    info->direct_alignment = file.alignment;
    info->io = direct && kvf_io_why_no_uring(&context->io) == NULL ? KVF_IO_URING : KVF_IO_THREADS;
    if ((flags & KVF_PATH_CUFILE) == 0) {
        snprintf(info->no_cufile, sizeof info->no_cufile, "not probed");
    } else if (!cufile_accepts(context, &file)) {
        snprintf(info->no_cufile, sizeof info->no_cufile, "%s", kvf_last_error());
    }
}

kvf_status kvf_path_query(kvf_context *context, const char *path, uint32_t flags,
                          kvf_path_info *info)
{
    KVF_TRY(kvf_context_check(context));
    if (path == NULL) {
        return kvf_fail(KVF_ERROR_INVALID, "path is NULL");
    }
    if ((flags & ~KVF_PATH_CUFILE) != 0) {
        return kvf_fail(KVF_ERROR_INVALID, "flags is %#x, with unknown bits", flags);
    }
    struct stat status;
    if (stat(path, &status) != 0) {
        return kvf_fail_os(KVF_ERROR_IO, errno, "cannot probe %s: %s", path,
                           kvf_os_error_text(errno));
    }
    char copy[PATH_MAX];
    char name[PATH_MAX + 32];
    snprintf(copy, sizeof copy, "%s", path);
    const char *directory = S_ISDIR(status.st_mode) ? copy : dirname(copy);
    snprintf(name, sizeof name, "%s/.kvferry-probe-XXXXXX", directory);
    errno = EFBIG;
    int fd = kvf_file_size_is_allowed(PROBE_BYTES) ? mkostemp(name, O_CLOEXEC) : -1;
    if (fd < 0) {
        return kvf_fail_os(KVF_ERROR_IO, errno, "cannot make a file in %s: %s", directory,
                           kvf_os_error_text(errno));
    }
    kvf_path_info found = {0};
    probe(context, fd, flags, &found);
    unlink(name);
    close(fd);
    return kvf_write_descriptor(info, &found, "info");
}
