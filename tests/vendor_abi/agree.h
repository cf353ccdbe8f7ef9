// Compares what the library declares by hand with a vendor's header, as this is compiled.
#ifndef KVF_VENDOR_ABI_AGREE_H
#define KVF_VENDOR_ABI_AGREE_H

#include <cstddef>
#include <type_traits>

#define _Static_assert static_assert

constexpr int SKIPPED = 77;

template <typename Ours, typename Theirs> struct agree;

// Our void stands for any type that the library never looks into.
template <typename Ours, typename Theirs> constexpr bool values_agree()
{
    if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
        return std::is_void_v<Ours>;
    } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
        return agree<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>::value;
    } else {
        // NOLINTNEXTLINE(misc-redundant-expression): the two may be one type
        return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs) &&
               std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
               std::is_class_v<Ours> == std::is_class_v<Theirs> &&
               std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
    }
}

template <typename Ours, typename Theirs>
struct agree : std::bool_constant<values_agree<Ours, Theirs>()> {
};

template <typename Our, typename... Ours, typename Their, typename... Theirs>
struct agree<Our(Ours...), Their(Theirs...)> {
    static constexpr bool compare()
    {
        if constexpr (sizeof...(Ours) == sizeof...(Theirs)) {
            return agree<Our, Their>::value && (agree<Ours, Theirs>::value && ...);
        }
        return false;
    }
    static constexpr bool value = compare();
};

static_assert(agree<int(void **, unsigned), int(char **, int)>::value);
static_assert(!agree<int(int *), int(long *)>::value);
static_assert(!agree<int(void *), int(long)>::value);
static_assert(!agree<int(int), int(int, int)>::value);

#define SAME_CALL(ours, theirs) static_assert(agree<decltype(ours), theirs>::value, #ours)
#define SAME_VALUE(ours, theirs) static_assert(long{ours} == long{theirs}, #ours)
#define SAME_FIELD(our_type, ours, their_type, theirs)                                             \
    static_assert(sizeof(our_type) == sizeof(their_type) &&                                        \
                      offsetof(our_type, ours) == offsetof(their_type, theirs) &&                  \
                      sizeof(our_type::ours) == sizeof(their_type::theirs),                        \
                  #ours)

#endif
